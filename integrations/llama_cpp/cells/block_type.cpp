#include "cells/block_type.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "formats/dtype.h"
#include "formats/rotation.h"

namespace tightkv::llama {
namespace {

constexpr std::size_t kByteCodes = 32;  // In a block that has such.
constexpr std::size_t kCodesPerByte = 4;
constexpr std::size_t kLowBytes = kByteCodes / kCodesPerByte;

/// A block may lie so many times as far from the pages, in squares, as the nearest block does.
constexpr float kMostDistance = 64;

/// The nearest codes that end in the kept bits.
void find_byte_codes(const float* from, const std::byte* low_bits, std::byte* block) {
  std::uint16_t half = 0;
  std::memcpy(&half, block, sizeof half);
  const float scale = detail::from_float16(half);
  const float density = scale == 0 ? 0 : 1 / scale;
  for (std::size_t part = 0; part < kCodesPerByte; ++part) {
    for (std::size_t i = 0; i < kLowBytes; ++i) {
      const int low = static_cast<int>(low_bits[i]) >> (2 * part) & 3;
      // Raised above 0, where a cast rounds down.
      const float raised = std::clamp(from[part * kLowBytes + i] * density + 130, 0.0F, 258.0F);
      const int code = std::min((static_cast<int>(raised) - low) / 4, 63) * 4 + low - 128;
      block[sizeof half + part * kLowBytes + i] = static_cast<std::byte>(code);
    }
  }
}

float squared_distance(const float* a, const float* b, std::size_t count) {
  float sum = 0;
  for (std::size_t i = 0; i < count; ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
  return sum;
}

}  // namespace

void BlockType::keep_remainder(const std::byte* blocks, std::size_t count,
                               std::byte* remainder) const {
  for (const std::byte* end = blocks + bytes_of(count); blocks != end; blocks += bytes) {
    remainder = std::copy_n(blocks, header_bytes, remainder);
    for (std::size_t i = 0; has_byte_codes && i < kLowBytes; ++i, ++remainder) {
      *remainder = {};
      for (std::size_t part = 0; part < kCodesPerByte; ++part)
        *remainder |= (blocks[header_bytes + part * kLowBytes + i] & std::byte{3}) << (2 * part);
    }
  }
}

void BlockType::quantize(const float* from, std::size_t count, const std::byte* remainder,
                         std::byte* blocks) const {
  const auto size = static_cast<std::int64_t>(count);
  if (remainder == nullptr) return from_floats(from, blocks, size);
  if (header_bytes == bytes) return void(std::copy_n(remainder, bytes_of(count), blocks));
  std::array<std::byte, 2 * detail::kMaxHeadDim> nearest;
  if (!has_byte_codes) {
    from_floats(from, nearest.data(), size);
    std::copy_n(nearest.data(), bytes_of(count), blocks);
  }
  for (std::size_t i = 0; i < count / numbers; ++i, remainder += remainder_bytes_of(numbers)) {
    std::copy_n(remainder, header_bytes, blocks + i * bytes);
    if (has_byte_codes)
      find_byte_codes(from + i * numbers, remainder + header_bytes, blocks + i * bytes);
  }
  if (has_byte_codes) return;

  // The codes of a block that is lost in the pages' noise may belong to a scale of the other sign.
  std::array<float, detail::kMaxHeadDim> kept;
  std::array<float, detail::kMaxHeadDim> best;
  to_floats(blocks, kept.data(), size);
  to_floats(nearest.data(), best.data(), size);
  const float noise = squared_distance(from, best.data(), count) * static_cast<float>(numbers) /
                      static_cast<float>(count);
  for (std::size_t first = 0; first < count; first += numbers) {
    if (squared_distance(from + first, &kept[first], numbers) > kMostDistance * noise)
      std::copy_n(&nearest[bytes_of(first)], bytes, blocks + bytes_of(first));
  }
}

}  // namespace tightkv::llama
