// Latent attention. A logit is the sum of two: one with the page's keys, and one with its values.
// For the second, the values are laid out as keys, once for all the rows, and meet a second reader.

using FourWords = std::uint32_t __attribute__((vector_size(16)));

/// From a word for each of four channels, with a token to a byte, to a word for each token.
TIGHTKV_INLINE FourWords transpose_bytes(FourWords words) {
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  const auto bytes = Bytes(words);
#if defined(__clang__)
  return FourWords(
      __builtin_shufflevector(bytes, bytes, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
#else
  return FourWords(
      __builtin_shuffle(bytes, Bytes{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}));
#endif
}

/// Codes of fewer than 4 bits come out with 4, at the same levels.
constexpr int bits_as_keys(int bits) { return bits == 0 || bits == 8 ? bits : 4; }

/// Has an instance for each of kFormats that has codes.
template <std::size_t kFormat = 1>
[[gnu::noinline]] void value_codes_as_keys(const SideView values, std::uint32_t* keys) {
  constexpr int kBits = kFormats[kFormat].bits;
  if constexpr (kFormat + 1 < kFormats.size()) {
    if (values.bits != kBits) return value_codes_as_keys<kFormat + 1>(values, keys);
  }
  constexpr int kWide = bits_as_keys(kBits);
  constexpr std::uint32_t kRaise = ((1 << kWide) - (1 << kBits)) / 2 * kEveryByte;
  const Index width = values.width;
  for (Index channel = 0; channel < width; channel += 32 / kWide, keys += kPageTokens) {
    TIGHTKV_UNROLL
    for (int quad = 0; quad < kPageTokens / kQuadCodes; ++quad) {
      const std::uint32_t* group = values.words() + quad / kGroupQuads * kBits * width + channel;
      const auto codes = [&](Index first) TIGHTKV_INLINE_LAMBDA {
        return unpack_quad<FourWords>(kBits, group + first, width, quad % kGroupQuads) + kRaise;
      };
      store(keys + quad * kQuadCodes,
            transpose_bytes(kWide == 8 ? codes(0) : codes(0) | codes(kQuadCodes) << 4));
    }
  }
}

/// The channels [first, first + shape.dim) of the queries, as rows of their own.
inline QueryRows channels_of(const LaneFormat& format, QueryRows queries, int first,
                             const SideFormat& shape, Scratch& scratch) {
  auto* rows = scratch.zeros<float>(Index{queries.count} * shape.width);
  for (Index row = 0; row < queries.count; ++row) {
    std::copy_n(queries.data + row * format.queries().width + first, shape.dim,
                rows + row * shape.width);
  }
  queries.data = rows;
  return queries;
}

/// The channels that meet a page's keys.
inline QueryRows channels_for_keys(const LaneFormat& format, const QueryRows& queries,
                                   Scratch& scratch) {
  return format.latent ? channels_of(format, queries, 0, format.keys, scratch) : queries;
}

/// A LogitReader or PanelLogits for the latent's share of the logits.
template <class Reader>
class LatentReader {
 public:
  /// Null unless the format is latent.
  static LatentReader* make(const LaneFormat& format, const QueryRows& queries,
                            Prefetcher& prefetcher, Scratch& scratch) {
    if (!format.latent) return nullptr;
    return new (scratch.take<LatentReader>(1)) LatentReader(format, queries, prefetcher, scratch);
  }

  [[gnu::noinline]] void open(const PageView& stored) {
    page = stored;
    page.turn = 0;
    page.stretch = 1;
    page.keys = stored.values;
    page.keys.bits = bits_as_keys(stored.values.bits);
    page.keys.matrix = reinterpret_cast<std::byte*>(matrix_);
    if (stored.values.bits != 0) {
      value_codes_as_keys(stored.values, page.keys.words());
    } else {
      lay_out_exact(stored);
    }
    reader.open(page);
  }

 private:
  LatentReader(const LaneFormat& format, const QueryRows& queries, Prefetcher& prefetcher,
               Scratch& scratch)
      : queries_(uncapped(channels_of(format, queries, format.keys.dim, format.values, scratch))),
        matrix_(scratch.take<Floats>(Index{kPageVectors} * format.values.width)),
        column_(scratch.take<Floats>(format.values.width)),
        page(format, {.data = reinterpret_cast<std::byte*>(matrix_)}),
        reader({format.values, format.values, format.dtype}, queries_, prefetcher, scratch) {}

  /// A cap and offsets are for the sum.
  static QueryRows uncapped(QueryRows queries) {
    queries.softcap = 0;
    queries.offsets = nullptr;
    return queries;
  }

  void lay_out_exact(const PageView& stored) {
    page.dtype = DType::kFloat32;
    const Index vectors = stored.capacity / kLanes;
    for (int v = 0; v < vectors; ++v) {
      load_exact_column(stored, Side::kValues, v * kLanes, column_);
      for (Index i = 0; i < stored.values.width; ++i) matrix_[i * vectors + v] = column_[i];
    }
  }

  QueryRows queries_;
  Floats* matrix_;  // Room for a page's keys in float32.
  Floats* column_;

 public:
  PageView page;  // The one that is open, whose keys are its values.
  Reader reader;
};
