constexpr Tile kCodeTile{4, 4};
constexpr Tile kPanelTile{8, 2};

template <int kBits, bool kSigned>
struct Dot {
  static constexpr int kBias = kBits == 8 ? 128 : 0;
  static constexpr bool kNarrow = false;

  /// A pair of products fits 16 bits: 2 * 128 * 127.
  TIGHTKV_INLINE static Ints add(Ints sum, Words codes, Words coefficients) {
    const int8x16_t a = vreinterpretq_s8_u32(codes);
    const int8x16_t b = vreinterpretq_s8_u32(coefficients);
    return vpadalq_s16(sum,
                       vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
  }
};

template <Side kSide, bool kFewBits>
struct PanelDot : PanelDefaults {
  using Sum = Ints;
  static constexpr bool kCentred = true;
  static constexpr float kLargestWeight = 127;

  TIGHTKV_INLINE static Ints add(Ints sum, const std::uint32_t* words, int column,
                                 const Words* rows) {
    return Dot<8, true>::add(sum, splat_word(words[column]), *rows);
  }
};

#include "kernels/generic/panels/no_bfloat16-inl.h"
