constexpr Tile kCodeTile{4, 2};
constexpr Tile kPanelTile{4, 3};

template <int kBits, bool kSigned>
struct Dot {
  static constexpr int kBias = 0;
  static constexpr bool kNarrow = false;

  TIGHTKV_INLINE static Ints add(Ints sum, Words codes, Words coefficients) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(coefficients)));
  }
};

#include "kernels/generic/panels/mixed_dot-inl.h"
#include "kernels/generic/panels/no_bfloat16-inl.h"
