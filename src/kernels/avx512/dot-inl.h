constexpr Tile kCodeTile{4, 4};
constexpr Tile kPanelTile{8, 3};

TIGHTKV_INLINE Ints multiply_pairs(Words unsigned_bytes, Words signed_bytes) {
  return Ints(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
}

TIGHTKV_INLINE Ints add_shorts(Ints a, Ints b) {
  return Ints(_mm512_add_epi16(__m512i(a), __m512i(b)));
}

TIGHTKV_INLINE Ints widen_pairs(Ints shorts) {
  return Ints(_mm512_madd_epi16(__m512i(shorts), _mm512_set1_epi16(1)));
}

TIGHTKV_INLINE Words abs_bytes(Words x) { return Words(_mm512_abs_epi8(__m512i(x))); }

TIGHTKV_INLINE Words times_sign_bytes(Words x, Words sign) {
  return Words(_mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(sign)),
                                    _mm512_setzero_si512(), __m512i(x)));
}

#include "kernels/generic/pairwise_dot-inl.h"
#include "kernels/generic/panels/no_bfloat16-inl.h"
