#include "cells/labels.h"

#include <algorithm>

#include "common/arithmetic.h"
#include "rows/marks.h"

namespace tightkv::llama {
namespace {

// From the lowest bit: strand (16), index (27), token + 1 (21); position + 1 (32), check (32).
constexpr int kNibbles = 32;
constexpr int kIndexShift = 16;
constexpr int kTokenShift = 43;
constexpr std::uint64_t kIndexMask = (1 << 27) - 1;
constexpr std::int32_t kMostTokens = (1 << 21) - 1;

std::uint64_t mixed(std::uint64_t x) {
  for (int round = 0; round < 2; ++round) x = (x ^ (x >> 32)) * 0xd6e8'feb8'6659'fd93;
  return x ^ (x >> 32);
}

}  // namespace

Labels::Labels(const Cache& cache, bool carried) : carried_(carried) {
  const LayerOptions& layer = cache.options().layers.front();
  if (!carried || (layer.format == Format::kExact && layer.value_format == Format::kExact)) return;
  const std::vector<Part> parts = parts_of(cache);
  int heads = 0;
  for (const Part part : parts) heads += heads_of(cache, part);
  // A restore holds the parts with labels in float16. Two nibbles still leave a record its room.
  const int nibbles_per_head = std::max(2, detail::ceil_div(kNibbles, heads));
  const int set_aside = detail::kMarkChannels + 4 * nibbles_per_head;
  for (const Part part : parts) {
    if (dim_of(cache, part) < set_aside) return;
  }
  set_aside_ = set_aside;
  for (int nibble = 0; nibble < kNibbles;) {
    const Part part = parts[places_.size()];
    std::vector<Place>& places = places_.emplace_back();
    for (int i = 0; i < nibbles_per_head * heads_of(cache, part) && nibble < kNibbles; ++i) {
      places.push_back({nibble++, i / nibbles_per_head * dim_of(cache, part) +
                                      detail::kMarkChannels + i % nibbles_per_head * 4});
    }
  }
}

detail::Precision Labels::unlabelled_precision() const {
  if (!carried_) return detail::Precision::kFormat;
  // Where no save can say that they have had their 8 bits, every restore would round them again.
  return set_aside_ != 0 ? detail::Precision::kEightBits : detail::Precision::kFloats;
}

Labels::Bits Labels::encode(const Label& label) const {
  const std::uint64_t token = label.token.id < kMostTokens ? label.token.id + 1 : 0;
  const std::uint64_t where =
      label.strand | (label.index & kIndexMask) << kIndexShift | token << kTokenShift;
  const std::uint64_t position = static_cast<std::uint32_t>(label.token.position) + 1U;
  return {where, position | mixed(mixed(where + set_aside_) + position) << 32};
}

void Labels::write(const Label& label, int part, std::uint16_t* row) const {
  const Bits bits = encode(label);
  for (const auto [nibble, channel] : places_[part])
    detail::write_nibble(row + channel, bits[nibble >> 4] >> (nibble & 15) * 4 & 15);
}

void Labels::prefetch(int part, const std::uint16_t* row) const {
  for (const Place& place : places_[part]) {
    __builtin_prefetch(row + place.channel);
    asm volatile("");  // GCC drops a loop that only prefetches.
  }
}

void Labels::read(int part, const std::uint16_t* row, Bits& bits) const {
  for (const auto [nibble, channel] : places_[part])
    bits[nibble >> 4] |= std::uint64_t{detail::read_nibble(row + channel)} << (nibble & 15) * 4;
}

std::optional<Label> Labels::decode(const Bits& bits) const {
  const Label label{static_cast<std::uint16_t>(bits[0]),
                    static_cast<std::int32_t>(bits[0] >> kIndexShift & kIndexMask),
                    {static_cast<std::int32_t>(bits[0] >> kTokenShift) - 1,
                     static_cast<std::int32_t>(static_cast<std::uint32_t>(bits[1]) - 1U)}};
  return set_aside_ != 0 && encode(label) == bits ? std::optional(label) : std::nullopt;
}

}  // namespace tightkv::llama
