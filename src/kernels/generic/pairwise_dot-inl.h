// The byte product of x86 without VNNI: unsigned times signed bytes, added in pairs that saturate
// at 16 bits.

template <int kBits, bool kSigned>
struct Dot {
  // A group of narrow codes fits 16 bits: 16 * 15 * 127 < 2^15. A pair of 8-bit codes fits only
  // once they are centred: 2 * 128 * 127.
  static constexpr bool kNarrow = kBits < 8;
  static constexpr int kBias = kNarrow ? 0 : 128;

  TIGHTKV_INLINE static Ints add(Ints sum, Words codes, Words coefficients) {
    if constexpr (kNarrow) {
      return add_shorts(sum, multiply_pairs(codes, coefficients));
    } else if constexpr (kSigned) {
      return sum +
             widen_pairs(multiply_pairs(abs_bytes(codes), times_sign_bytes(coefficients, codes)));
    } else {
      return sum + widen_pairs(multiply_pairs(coefficients, codes));
    }
  }

  TIGHTKV_INLINE static Ints widen(Ints sum) { return widen_pairs(sum); }
};
