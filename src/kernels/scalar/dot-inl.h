constexpr Tile kCodeTile{2, 2};
constexpr Tile kPanelTile{4, 2};

template <int kBits, bool kSigned>
struct Dot {
  static constexpr int kBias = 0;
  static constexpr bool kNarrow = false;

  TIGHTKV_INLINE static Ints add(Ints sum, Words codes, Words coefficients) {
    TIGHTKV_UNROLL
    for (int shift = 0; shift < 32; shift += 8) {
      sum += static_cast<std::uint8_t>(codes >> shift) *
             static_cast<std::int8_t>(coefficients >> shift);
    }
    return sum;
  }
};

#include "kernels/generic/panels/mixed_dot-inl.h"
#include "kernels/generic/panels/no_bfloat16-inl.h"
