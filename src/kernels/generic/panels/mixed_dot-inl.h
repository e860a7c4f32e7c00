/// For an instruction set whose Dot multiplies unsigned by signed bytes, into 32 bits.
template <Side kSide, bool kFewBits>
struct PanelDot : PanelDefaults {
  using Sum = Ints;
  static constexpr bool kCentred = kSide == Side::kValues;

  TIGHTKV_INLINE static Ints add(Ints sum, const std::uint32_t* words, int column,
                                 const Words* rows) {
    const Words codes = splat_word(words[column]);
    return kCentred ? Dot<8, true>::add(sum, *rows, codes) : Dot<8, true>::add(sum, codes, *rows);
  }
};
