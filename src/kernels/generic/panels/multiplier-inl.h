// What a multiplier of panels/product-inl.h is. An instruction set's PanelDot<side, few bits> is
// one, for codes.
//
// `add(sum, words, column, rows)` adds the products of kWords words of depth to one column's sum.
// `words` is [kWords][kBlockColumns], and `rows` [kWords], with a query row in each lane.

/// A page's side is laid out for a product in blocks of so many columns.
constexpr int kBlockColumns = 16;

struct PanelDefaults {
  static constexpr int kAnyDepth = 1 << 30;

  static constexpr int kWords = 1;
  /// The words of depth that a sum can hold before `finish`.
  static constexpr int kSpan = kAnyDepth;
  /// Codes come less half their range, as signed bytes.
  static constexpr bool kCentred = false;
  /// The bound on a coefficient, 127 for queries, holds for the sum of each pair too.
  static constexpr bool kBoundsPairs = false;
  static constexpr float kLargestWeight = 255;

  /// Applied beforehand to each two words of depth, of both operands.
  TIGHTKV_INLINE static void pair_up(Words& /*even*/, Words& /*odd*/) {}

  /// Turns what two neighbouring columns have added up into their results.
  template <class Sum>
  TIGHTKV_INLINE static void finish(Sum& /*even*/, Sum& /*odd*/) {}
};

struct FloatDot : PanelDefaults {
  using Sum = Floats;

  TIGHTKV_INLINE static Floats add(Floats sum, const std::uint32_t* words, int column,
                                   const Words* rows) {
    return mul_add(load(rows), splat(load<float>(words + column)), sum);
  }
};
