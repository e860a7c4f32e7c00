// From a caller's pool into an open page, so that `attend` can read it. Only bits move: nothing is
// rounded.

constexpr Index kVectorBytes = sizeof(Words);

/// `kElement` is float32, float16 (which stands for bfloat16 too) or an FP8 type.
template <ops::Element kElement>
class Gather {
 public:
  explicit Gather(const ScatteredRows& from) : from_(from), row_bytes_(from.dim * kSize) {}

  /// Keys are transposed as words, so narrow elements share the cost of each shuffle.
  void keys(const PageView& page) const {
    const Index channel_bytes = Index{page.capacity} * kGatheredSize;
    for (int token = 0; token < round_up<int>(page.count, kCapacityStep); token += kLanes) {
      std::byte* column = exact_token(page, Side::kKeys, token);
      for (Index byte = 0; byte < row_bytes_; byte += kVectorBytes) {
        Words square[kLanes];
        if (byte + kVectorBytes <= row_bytes_) [[likely]] {
          TIGHTKV_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = load<Words>(row(token + i) + byte);
        } else {
          for (int i = 0; i < kLanes; ++i) square[i] = load_tail<Words>(token + i, byte);
        }
        transpose(square);
        const Index words = std::min(ceil_div(row_bytes_ - byte, 4), Index{kLanes});
        for (Index i = 0; i < words; ++i) {
          fetch(token + i, byte);
          store_channels(column + (byte + 4 * i) / kSize * channel_bytes, channel_bytes, square[i]);
        }
      }
    }
  }

  void values(const PageView& page) const {
    constexpr Index kStep = kVectorBytes * kSize / kGatheredSize;
    using Bytes [[gnu::vector_size(kStep)]] = std::uint8_t;
    for (int token = 0; token < page.count; ++token) {
      std::byte* to = exact_token(page, Side::kValues, token);
      for (Index byte = 0; byte < row_bytes_; byte += kStep, to += kVectorBytes) {
        fetch(token, byte);
        const auto x = byte + kStep <= row_bytes_ ? load<Bytes>(row(token) + byte)
                                                  : load_tail<Bytes>(token, byte);
        if constexpr (kSize == 1) {
          store(to, halves_of<kElement>(__builtin_convertvector(x, Shorts) << 8));
        } else {
          store(to, x);
        }
      }
    }
  }

 private:
  static constexpr Index kLine = 64;
  static constexpr Index kSize = kElement == ops::Element::kFloat32   ? 4
                                 : kElement == ops::Element::kFloat16 ? 2
                                                                      : 1;
  static constexpr Index kGatheredSize = kSize == 4 ? 4 : 2;

  [[nodiscard]] TIGHTKV_INLINE const std::byte* row(Index token) const {
    return from_.rows[token] + from_.offset;
  }

  template <class V>
  [[nodiscard]] TIGHTKV_INLINE V load_tail(Index token, Index byte) const {
    V x{};
    std::memcpy(&x, row(token) + byte, row_bytes_ - byte);
    return x;
  }

  /// For each line read, asks for one line of a row to come.
  TIGHTKV_INLINE void fetch(Index token, Index byte) const {
    if (byte % kLine == 0 && token < std::ssize(from_.upcoming)) {
      __builtin_prefetch(from_.upcoming[token] + byte, 0, 2);
    }
  }

  /// Each lane of `word` has neighbouring channels of one token.
  TIGHTKV_INLINE static void store_channels(std::byte* to, Index stride, Words word) {
    if constexpr (kSize == 4) {
      store(to, word);
    } else if constexpr (kSize == 2) {
      store_pair(to, stride, word);
    } else {
      const auto pairs = __builtin_bit_cast(Shorts, word);
      store_pair(to, 2 * stride, __builtin_bit_cast(Words, halves_of<kElement>(pairs << 8)));
      store_pair(to + stride, 2 * stride, __builtin_bit_cast(Words, halves_of<kElement>(pairs)));
    }
  }

  TIGHTKV_INLINE static void store_pair(std::byte* to, Index stride, Words pair) {
    store_shorts(to, pair & 0xffffU);
    store_shorts(to + stride, pair >> 16);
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
