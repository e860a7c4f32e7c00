/// For an instruction set that has no products of bfloat16.
struct BFloat16Dot : FloatDot {
  static constexpr bool is_fast() { return false; }
};
