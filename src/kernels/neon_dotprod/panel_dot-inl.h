constexpr Tile kPanelTile{8, 3};

template <Side kSide, bool kFewBits>
struct PanelDot : PanelDefaults {
  using Sum = Ints;
  static constexpr bool kCentred = true;
  static constexpr float kLargestWeight = 127;

  TIGHTKV_INLINE static Ints add(Ints sum, const std::uint32_t* words, int column,
                                 const Words* rows) {
    return dot_with_word(sum, *rows, words, column);
  }
};

#include "kernels/generic/panels/no_bfloat16-inl.h"
