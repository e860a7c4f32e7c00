constexpr Tile kCodeTile{4, 4};

template <int kBits, bool kSigned>
struct Dot {
  static constexpr int kBias = 0;
  static constexpr bool kNarrow = false;

  TIGHTKV_INLINE static Ints add(Ints sum, Words codes, Words coefficients) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(coefficients)));
  }
};
