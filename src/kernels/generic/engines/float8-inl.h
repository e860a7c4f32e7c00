// To and from FP8.

using Bytes = std::uint8_t __attribute__((vector_size(sizeof(Words) / 2)));
using Shorts = std::uint16_t __attribute__((vector_size(sizeof(Words))));
using SignedShorts = std::int16_t __attribute__((vector_size(sizeof(Words))));

/// `Float8::encode` in every lane, sign-extended.
TIGHTKV_INLINE Ints float8_of(Floats x, const Float8& type) {
  const int shift = type.dropped_bits();
  const Floats magnitude = min(abs(x), splat(type.largest));
  const Words rebased = bits_of(magnitude) - type.rebias();
  const Words normal = (rebased + ((1U << (shift - 1)) - 1) + ((rebased >> shift) & 1U)) >> shift;
  const Words subnormal = bits_of(magnitude + type.subnormal_rounder()) & 0x7fU;
  Words code = magnitude < type.least_normal() ? subnormal : normal;
  code = abs(x) <= kInfinity ? code : splat_word(Float8::kNaN);
  return __builtin_bit_cast(Ints, code) | ((__builtin_bit_cast(Ints, x) >> 31) & ~0x7f);
}

void store_float8(const float* from, int dim, float scale, const Float8& type, std::byte* to) {
  const Float8 local = type;  // Stores to bytes could alias the original.
  auto* codes = reinterpret_cast<std::int8_t*>(to);
  int i = 0;
  for (; i + kLanes <= dim; i += kLanes) {
    store_bytes(codes + i, float8_of(load(from + i) / scale, local));
  }
  for (; i < dim; ++i) to[i] = std::byte{local.encode(from[i] / scale)};
}

/// Widens FP8 in the high byte of each lane to float16; see kGatheredE4M3Factor.
template <ops::Element kElement>
TIGHTKV_INLINE Shorts halves_of(Shorts x) {
  if constexpr (kElement == ops::Element::kFloat8E5M2) return x & 0xff00;
  const auto shifted =
      __builtin_bit_cast(Shorts, __builtin_bit_cast(SignedShorts, x) >> 1) & 0xbf80;
  return shifted | ((shifted + 0x80) & 0x4000);  // Only NaN carries, into the exponent's top bit.
}
