constexpr Tile kPanelTile{8, 3};

/// Four columns' codes are loaded together, and each product names its lane.
template <Side kSide, bool kFewBits>
struct PanelDot : PanelDefaults {
  using Sum = Ints;
  static constexpr bool kCentred = true;
  static constexpr float kLargestWeight = 127;

  TIGHTKV_INLINE static Ints add(Ints sum, const std::uint32_t* words, int column,
                                 const Words* rows) {
    const int8x16_t codes = vreinterpretq_s8_u32(vld1q_u32(words + column / 4 * 4));
    const int8x16_t coefficients = vreinterpretq_s8_u32(*rows);
    if (column % 4 == 0) return vdotq_laneq_s32(sum, coefficients, codes, 0);
    if (column % 4 == 1) return vdotq_laneq_s32(sum, coefficients, codes, 1);
    if (column % 4 == 2) return vdotq_laneq_s32(sum, coefficients, codes, 2);
    return vdotq_laneq_s32(sum, coefficients, codes, 3);
  }
};

#include "kernels/generic/panels/no_bfloat16-inl.h"
