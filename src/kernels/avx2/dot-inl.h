constexpr Tile kCodeTile{4, 2};
constexpr Tile kPanelTile{4, 2};

TIGHTKV_INLINE Ints multiply_pairs(Words unsigned_bytes, Words signed_bytes) {
  return Ints(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}

TIGHTKV_INLINE Ints add_shorts(Ints a, Ints b) {
  return Ints(_mm256_add_epi16(__m256i(a), __m256i(b)));
}

TIGHTKV_INLINE Ints widen_pairs(Ints shorts) {
  return Ints(_mm256_madd_epi16(__m256i(shorts), _mm256_set1_epi16(1)));
}

TIGHTKV_INLINE Words abs_bytes(Words x) { return Words(_mm256_abs_epi8(__m256i(x))); }

TIGHTKV_INLINE Words times_sign_bytes(Words x, Words sign) {
  return Words(_mm256_sign_epi8(__m256i(x), __m256i(sign)));
}

#include "kernels/generic/pairwise_dot-inl.h"
#include "kernels/generic/panels/no_bfloat16-inl.h"
