constexpr int kLanes = 8;
constexpr Tile kFloatTile{6, 2};

using Floats = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));
using Words = std::uint32_t __attribute__((vector_size(32)));

TIGHTKV_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TIGHTKV_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
TIGHTKV_INLINE Ints round_to_ints(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }

TIGHTKV_INLINE bool any_greater(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)) != 0;
}

TIGHTKV_INLINE Floats load_halves(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

TIGHTKV_INLINE void store_halves(void* to, Floats x) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

TIGHTKV_INLINE Words load_shorts(const void* from) {
  return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}

TIGHTKV_INLINE void store_shorts(void* to, Words x) {
  _mm_storeu_si128(static_cast<__m128i*>(to),
                   _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                    _mm256_extracti128_si256(__m256i(x), 1)));
}

TIGHTKV_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}

TIGHTKV_INLINE void store_bytes(void* to, Ints x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}

TIGHTKV_INLINE Words pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m256i by_half = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(a), __m256i(b)),
                                             _mm256_packs_epi32(__m256i(c), __m256i(d)));
  return Words(_mm256_permutevar8x32_epi32(by_half, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

#include "kernels/generic/vector-inl.h"
