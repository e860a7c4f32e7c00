// What one GPU thread does. It is all constexpr, which nvcc compiles for the device, and which any
// compiler can test on the host.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

#include "arrays/addressing.h"
#include "formats/dtype.h"
#include "formats/float8.h"

namespace tightkv::detail {

template <class T, class... Index>
constexpr T element_at(const Array& array, Index... index) {
  return *static_cast<const T*>(static_cast<const void*>(address_of(array, index...)));
}

template <class T>
constexpr void store_element(void* to, T value) {
  *static_cast<T*>(to) = value;
}

/// The keys or the values of a call.
struct DeviceStream {
  Array tokens;
  MutableArray pool;
  Array scales;

  [[nodiscard]] constexpr float scale(std::int64_t head) const {
    const bool shared = scales.rank == 0 || scales.shape[0] == 1;
    return shared ? element_at<float>(scales) : element_at<float>(scales, head);
  }

  [[nodiscard]] constexpr float value(std::int64_t token, int head, int channel) const {
    if (tokens.element == Element::kFloat32) return element_at<float>(tokens, token, head, channel);
    const auto bits = element_at<std::uint16_t>(tokens, token, head, channel);
    return tokens.element == Element::kFloat16 ? from_float16(bits)
                                               : std::bit_cast<float>(std::uint32_t{bits} << 16);
  }
};

/// Thread number `thread` of `threads` takes every so-manyth item, so neighbours touch neighbouring
/// memory.
struct DeviceWrite {
  DeviceStream keys;
  DeviceStream values;
  Array slots;
  bool to_float8;
  Float8 float8;

  [[nodiscard]] constexpr std::int64_t slot(std::int64_t token) const {
    return slots.element == Element::kInt32 ? element_at<std::int32_t>(slots, token)
                                            : element_at<std::int64_t>(slots, token);
  }

  [[nodiscard]] constexpr bool slots_fit(std::int64_t thread, std::int64_t threads) const {
    for (std::int64_t token = thread; token < slots.shape[0]; token += threads) {
      if (slot(token) >= keys.pool.shape[0] * keys.pool.shape[1]) return false;
    }
    return true;
  }

  [[nodiscard]] constexpr bool scales_are_positive(std::int64_t thread,
                                                   std::int64_t threads) const {
    for (std::int64_t head = thread; to_float8 && head < keys.pool.shape[2]; head += threads) {
      if (!is_positive(keys.scale(head)) || !is_positive(values.scale(head))) return false;
    }
    return true;
  }

  /// A block of threads writes one token.
  constexpr void write_token(std::int64_t token, int thread, int threads) const {
    const std::int64_t target = slot(token);
    if (target < 0) return;
    write(keys, token, target, thread, threads);
    write(values, token, target, thread, threads);
  }

 private:
  static constexpr bool is_positive(float scale) {
    return scale > 0 && scale <= std::numeric_limits<float>::max();
  }

  constexpr void write(const DeviceStream& stream, std::int64_t token, std::int64_t target,
                       int thread, int threads) const {
    const std::int64_t page = target / stream.pool.shape[1];
    const std::int64_t row = target % stream.pool.shape[1];
    const auto dim = static_cast<int>(stream.pool.shape[3]);
    for (int i = thread; i < stream.pool.shape[2] * dim; i += threads) {
      const int head = i / dim;
      const int channel = i % dim;
      void* to = address_of(stream.pool, page, row, head, channel);
      if (to_float8) {
        store_element(to, float8.encode(stream.value(token, head, channel) / stream.scale(head)));
      } else if (stream.pool.element == Element::kFloat32) {
        store_element(to, element_at<std::uint32_t>(stream.tokens, token, head, channel));
      } else {
        store_element(to, element_at<std::uint16_t>(stream.tokens, token, head, channel));
      }
    }
  }
};

}  // namespace tightkv::detail
