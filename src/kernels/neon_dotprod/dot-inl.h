constexpr Tile kCodeTile{4, 4};

template <int kBits, bool kSigned>
struct Dot {
  static constexpr int kBias = kBits == 8 ? 128 : 0;  // sdot takes signed bytes on both sides.
  static constexpr bool kNarrow = false;

  TIGHTKV_INLINE static Ints add(Ints sum, Words codes, Words coefficients) {
    return vdotq_s32(sum, vreinterpretq_s8_u32(codes), vreinterpretq_s8_u32(coefficients));
  }
};
