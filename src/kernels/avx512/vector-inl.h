constexpr int kLanes = 16;
constexpr Tile kFloatTile{6, 4};

using Floats = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));
using Words = std::uint32_t __attribute__((vector_size(64)));

// Under a full mask an intrinsic is the same instruction, but GCC 12 no longer warns about its own
// undefined pass-through operand.
constexpr __mmask16 kAll = 0xffff;

TIGHTKV_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TIGHTKV_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
TIGHTKV_INLINE Ints round_to_ints(Floats x) { return Ints(_mm512_maskz_cvtps_epi32(kAll, x)); }

TIGHTKV_INLINE bool any_greater(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0;
}

TIGHTKV_INLINE Floats load_halves(const void* from) {
  return _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

TIGHTKV_INLINE void store_halves(void* to, Floats x) {
  _mm256_storeu_si256(static_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT));
}

TIGHTKV_INLINE Words load_shorts(const void* from) {
  return Words(
      _mm512_maskz_cvtepu16_epi32(kAll, _mm256_loadu_si256(static_cast<const __m256i*>(from))));
}

TIGHTKV_INLINE void store_shorts(void* to, Words x) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_maskz_cvtepi32_epi16(kAll, __m512i(x)));
}

TIGHTKV_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm512_maskz_cvtepi8_epi32(kAll, _mm_loadu_si128(static_cast<const __m128i*>(from))));
}

TIGHTKV_INLINE void store_bytes(void* to, Ints x) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(kAll, __m512i(x)));
}

TIGHTKV_INLINE Words pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m512i by_quarter = _mm512_packs_epi16(_mm512_packs_epi32(__m512i(a), __m512i(b)),
                                                _mm512_packs_epi32(__m512i(c), __m512i(d)));
  return Words(_mm512_maskz_permutexvar_epi32(
      kAll, _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), by_quarter));
}

/// See generic/exponential-inl.h. The polynomial is the same fit, on [0, 1].
TIGHTKV_INLINE Floats rough_exp2(Floats x) {
  const Floats fraction = _mm512_maskz_reduce_ps(kAll, x, _MM_FROUND_TO_NEG_INF);
  Floats power = mul_add(fraction, _mm512_set1_ps(0.0780244888F), _mm512_set1_ps(0.226067575F));
  power = mul_add(fraction, power, _mm512_set1_ps(0.695833179F));
  power = mul_add(fraction, power, _mm512_set1_ps(0.999925277F));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, _mm512_set1_ps(kLeastExponent), _CMP_NLT_UQ),
                                power, x);
}

#include "kernels/generic/vector-inl.h"
