constexpr Tile kCodeTile{4, 4};
constexpr Tile kPanelTile{8, 3};

template <int kBits, bool kSigned>
struct Dot {
  static constexpr int kBias = 0;
  static constexpr bool kNarrow = false;

  TIGHTKV_INLINE static Ints add(Ints sum, Words codes, Words coefficients) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(coefficients)));
  }
};

#include "kernels/generic/panels/mixed_dot-inl.h"

/// Written in assembly, so that CPUs with and without the instruction share an instruction set.
struct BFloat16Dot : PanelDefaults {
  using Sum = Floats;

  static bool is_fast() { return x86::has_fast_bfloat16(); }

  TIGHTKV_INLINE static Floats add(Floats sum, const std::uint32_t* words, int column,
                                   const Words* rows) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(*rows), "v"(splat_word(words[column])));
    return sum;
  }
};
