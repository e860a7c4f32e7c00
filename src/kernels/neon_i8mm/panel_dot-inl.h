constexpr Tile kPanelTile{8, 2};

/// One instruction multiplies two rows by two columns, eight deep. So the sums of a pair of columns
/// hold rows 0 and 1, and rows 2 and 3, until `finish` sorts them by column.
template <Side kSide, bool kFewBits>
struct PanelDot : PanelDefaults {
  using Sum = Ints;
  static constexpr int kWords = 2;
  static constexpr bool kCentred = true;

  TIGHTKV_INLINE static void pair_up(Words& even, Words& odd) {
    const Words first_two = vzip1q_u32(even, odd);
    odd = vzip2q_u32(even, odd);
    even = first_two;
  }

  TIGHTKV_INLINE static Ints add(Ints sum, const std::uint32_t* words, int column,
                                 const Words* rows) {
    const int8x16_t codes =
        vreinterpretq_s8_u32(vld1q_u32(words + column % 4 / 2 * kBlockColumns + column / 4 * 4));
    return kSide == Side::kKeys ? vmmlaq_s32(sum, vreinterpretq_s8_u32(rows[column % 2]), codes)
                                : vusmmlaq_s32(sum, vreinterpretq_u8_u32(rows[column % 2]), codes);
  }

  TIGHTKV_INLINE static void finish(Ints& even, Ints& odd) {
    const Ints first_column = vuzp1q_s32(even, odd);
    odd = vuzp2q_s32(even, odd);
    even = first_column;
  }
};

#ifdef TIGHTKV_NO_ARM_BFLOAT16
#include "kernels/generic/panels/no_bfloat16-inl.h"
#else
struct BFloat16Dot : PanelDefaults {
  using Sum = Floats;

  static constexpr bool is_fast() { return true; }

  TIGHTKV_INLINE static Floats add(Floats sum, const std::uint32_t* words, int column,
                                   const Words* rows) {
    const bfloat16x8_t pairs = vreinterpretq_bf16_u32(vld1q_u32(words + column / 4 * 4));
    const bfloat16x8_t coefficients = vreinterpretq_bf16_u32(load<Words>(rows));
    if (column % 4 == 0) return vbfdotq_laneq_f32(sum, coefficients, pairs, 0);
    if (column % 4 == 1) return vbfdotq_laneq_f32(sum, coefficients, pairs, 1);
    if (column % 4 == 2) return vbfdotq_laneq_f32(sum, coefficients, pairs, 2);
    return vbfdotq_laneq_f32(sum, coefficients, pairs, 3);
  }
};
#endif
