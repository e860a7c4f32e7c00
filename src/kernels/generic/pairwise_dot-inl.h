// The byte product of x86 without VNNI: unsigned times signed bytes, added in pairs that saturate
// at 16 bits.

template <int kBits, bool kSigned>
struct Dot {
  // Two groups of narrow codes fit 16 bits. Queries' pairs are bounded, and 16 * 15 * 128 < 2^15.
  // Weights count against levels, and 32 * 7.5 * 127 < 2^15. A pair of 8-bit codes
  // fits only once they are centred: 2 * 128 * 127.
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

/// A pair of products fits 16 bits because the pair of coefficients adds up to a byte at most. With
/// few bits, so do the sums of two groups: 16 * 256 * 8 = 2^15.
template <Side kSide, bool kFewBits>
struct PanelDot : PanelDefaults {
  using Sum = Ints;
  static constexpr bool kCentred = kSide == Side::kValues;
  static constexpr bool kBoundsPairs = true;
  static constexpr int kSpan = kFewBits && kSide == Side::kKeys ? 2 * kGroupQuads : kAnyDepth;

  TIGHTKV_INLINE static Ints add(Ints sum, const std::uint32_t* words, int column,
                                 const Words* rows) {
    const Words codes = splat_word(words[column]);
    const Ints pairs = kCentred ? multiply_pairs(*rows, codes) : multiply_pairs(codes, *rows);
    return kFewBits ? add_shorts(sum, pairs) : sum + widen_pairs(pairs);
  }

  TIGHTKV_INLINE static void finish(Ints& even, Ints& odd) {
    if constexpr (kFewBits) {
      even = widen_pairs(even);
      odd = widen_pairs(odd);
    }
  }
};
