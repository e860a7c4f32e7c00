// From a caller's pool into an open page, so that `attend` can read it. Only bits move: nothing is
// rounded.

constexpr Index kVectorBytes = sizeof(Words);

/// `kElement` is float32, float16 (which stands for bfloat16 too) or an FP8 type.
template <ops::Element kElement>
class Gather {
 public:
  explicit Gather(const ScatteredRows& from) : from_(from), row_bytes_(from.dim * kSize) {}

  TIGHTKV_INLINE void keys(const PageView& page) const {
    const Index channel_bytes = Index{page.capacity} * kGatheredSize;
    const int tokens = round_up<int>(page.count, kCapacityStep);
    for (int token = 0; token < tokens; token += kUnitsPerWord * kLanes) {
      std::byte* column = exact_token(page, Side::kKeys, token);
      for (Index byte = 0; byte < row_bytes_; byte += kVectorBytes) {
        Words squares[kUnitsPerWord][kLanes];
        load_squares(token, byte, squares);
        for (Index part = 0; part < kUnitsPerWord; ++part) {
          Words square[kLanes];
          std::copy_n(squares[part], kLanes, square);
          transpose(square);
          TIGHTKV_UNROLL
          for (Index i = 0; i < kLanes; ++i) {
            const Index start = byte + 4 * i + 2 * part;
            if (start >= row_bytes_) break;
            store_unit(column + start / kSize * channel_bytes, channel_bytes, square[i]);
            if (byte % kLine == 0) fetch(token + part * kLanes + i, byte);
          }
        }
      }
    }
  }

  TIGHTKV_INLINE void values(const PageView& page) const {
    constexpr Index kStep = sizeof(Step);
    const int tokens = page.count;
    const Index stride = Index{page.values.width} * kGatheredSize;
    std::byte* const first = exact_token(page, Side::kValues, 0);
    for (int token = 0; token < tokens; ++token) {
      for (Index byte = 0; byte < row_bytes_; byte += kLine) fetch(token, byte);
      const std::byte* from = row(token);
      std::byte* to = first + token * stride;
      Index byte = 0;
      for (; byte + kStep <= row_bytes_; byte += kStep, to += kVectorBytes) {
        store_values(to, load<Step>(from + byte));
      }
      if (byte < row_bytes_) store_values(to, load_tail<Step>(token, byte));
    }
  }

 private:
  static constexpr Index kLine = 64;
  static constexpr Index kSize = kElement == ops::Element::kFloat32   ? 4
                                 : kElement == ops::Element::kFloat16 ? 2
                                                                      : 1;
  static constexpr Index kGatheredSize = kSize == 4 ? 4 : 2;
  // Keys are transposed in units of a gathered element's size: one channel, or two of FP8.
  static constexpr Index kUnitsPerWord = 4 / kGatheredSize;
  using Step = std::conditional_t<kSize == 1, Bytes, Words>;  // Of values: it fills one vector.

  [[nodiscard]] TIGHTKV_INLINE const std::byte* row(Index token) const {
    return from_.rows[token] + from_.offset;
  }

  template <class V>
  [[nodiscard]] TIGHTKV_INLINE V load_tail(Index token, Index byte) const {
    V x{};
    std::memcpy(&x, row(token) + byte, row_bytes_ - byte);
    return x;
  }

  /// Called once for each line read, so that a row to come arrives at the same pace.
  TIGHTKV_INLINE void fetch(Index token, Index byte) const {
    __builtin_prefetch(from_.upcoming[token] + byte, 0, 2);
  }

  /// The words of a square's vector hold one unit each of as many tokens as fit. With two, the
  /// first square has the even units and the second the odd ones.
  TIGHTKV_INLINE void load_squares(Index token, Index byte, Words (*squares)[kLanes]) const {
    const bool whole = byte + kVectorBytes <= row_bytes_;
    for (Index i = 0; i < kLanes; ++i, token += kUnitsPerWord) {
      const auto a = whole ? load<Words>(row(token) + byte) : load_tail<Words>(token, byte);
      if constexpr (kUnitsPerWord == 1) {
        squares[0][i] = a;
      } else {
        const auto b =
            whole ? load<Words>(row(token + 1) + byte) : load_tail<Words>(token + 1, byte);
        squares[0][i] = (a & 0xffffU) | (b << 16);
        squares[1][i] = (a >> 16) | (b & 0xffff0000U);
      }
    }
  }

  /// Stores the same unit of a vector's worth of tokens.
  TIGHTKV_INLINE static void store_unit(std::byte* to, Index channel_bytes, Words units) {
    if constexpr (kSize == 1) {
      const auto pairs = __builtin_bit_cast(Shorts, units);
      store(to, halves_of<kElement>(pairs << 8));
      store(to + channel_bytes, halves_of<kElement>(pairs));
    } else {
      store(to, units);
    }
  }

  TIGHTKV_INLINE static void store_values(std::byte* to, Step x) {
    if constexpr (kSize == 1) {
      store(to, halves_of<kElement>(__builtin_convertvector(x, Shorts) << 8));
    } else {
      store(to, x);
    }
  }

  ScatteredRows from_;
  Index row_bytes_;
};

template <Side kSide, ops::Element kElement>
void gather_as(const ScatteredRows& from, const PageView& page) {
  const Gather<kElement> gather(from);
  return kSide == Side::kKeys ? gather.keys(page) : gather.values(page);
}

template <Side kSide>
void gather(const ScatteredRows& from, const PageView& page) {
  using enum ops::Element;
  if (from.element == kFloat32) return gather_as<kSide, kFloat32>(from, page);
  if (from.element == kFloat8E4M3) return gather_as<kSide, kFloat8E4M3>(from, page);
  if (from.element == kFloat8E5M2) return gather_as<kSide, kFloat8E5M2>(from, page);
  gather_as<kSide, kFloat16>(from, page);
}
