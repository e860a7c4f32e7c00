// Vectors of one lane, in plain C++.

constexpr int kLanes = 1;
constexpr Tile kFloatTile{2, 16};

using Floats = float;
using Ints = std::int32_t;
using Words = std::uint32_t;

TIGHTKV_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
TIGHTKV_INLINE Floats to_floats(Ints x) { return static_cast<float>(x); }
TIGHTKV_INLINE bool any_greater(Floats a, Floats b) { return a > b; }

/// For magnitudes below 2^22, which the addition rounds to the nearest integer.
TIGHTKV_INLINE Ints round_to_ints(Floats x) {
  return static_cast<Ints>(__builtin_bit_cast(Words, x + 0x1.8p23F) - 0x4b400000U);
}

TIGHTKV_INLINE Words load_shorts(const void* from) {
  std::uint16_t value = 0;
  std::memcpy(&value, from, sizeof value);
  return value;
}

TIGHTKV_INLINE void store_shorts(void* to, Words x) {
  const auto value = static_cast<std::uint16_t>(x);
  std::memcpy(to, &value, sizeof value);
}

TIGHTKV_INLINE Floats load_halves(const void* from) { return from_float16(load_shorts(from)); }
TIGHTKV_INLINE void store_halves(void* to, Floats x) { store_shorts(to, to_float16(x)); }
TIGHTKV_INLINE Ints load_bytes(const std::int8_t* from) { return *from; }
TIGHTKV_INLINE void store_bytes(std::int8_t* to, Ints x) { *to = static_cast<std::int8_t>(x); }

#include "kernels/generic/vector-inl.h"
