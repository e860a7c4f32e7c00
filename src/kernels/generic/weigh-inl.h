// The attention weights themselves, for eviction policies. A row's weights are known only once all
// its logits are, so a few rows at a time keep theirs.

constexpr int kWeighRows = 12;

/// The logarithm of one row's softmax denominator. `logits`: [pages][kWeighRows][64].
template <bool kPrecise>
float log_sum(const Floats* logits, Index pages, float top, float rival) {
  const float reference = std::max({top, rival, SoftmaxState::kEmpty});
  Floats sums[kPageVectors]{};
  for (Index page = 0; page < pages; ++page, logits += Index{kWeighRows} * kPageVectors) {
    TIGHTKV_UNROLL
    for (int v = 0; v < kPageVectors; ++v) sums[v] += exp2<kPrecise>(logits[v] - reference);
  }
  for (int v = 1; v < kPageVectors; ++v) sums[0] += sums[v];
  const float sum = reduce<Reduction::kSum>(sums[0]) + std::exp2(rival - reference);
  return reference + std::log2(std::max(sum, 1.0F));
}

/// The largest weight is that of the largest exponent, so kMax takes one power for all the rows.
template <Reduction kHow>
void fold_weights(const Floats* logits, Index pages, int rows, const float* log_sums,
                  Floats* weights) {
  constexpr bool kAdds = kHow == Reduction::kSum;
  for (Index page = 0; page < pages; ++page, weights += kPageVectors) {
    Floats folded[kPageVectors];
    std::fill_n(folded, kPageVectors, splat(kAdds ? 0 : -kInfinity));
    for (Index r = 0; r < rows; ++r) {
      const Floats* row = logits + (page * kWeighRows + r) * kPageVectors;
      TIGHTKV_UNROLL
      for (int v = 0; v < kPageVectors; ++v) {
        const Floats exponent = row[v] - log_sums[r];
        folded[v] = combine<kHow>(kAdds ? exp2<true>(exponent) : exponent, folded[v]);
      }
    }
    TIGHTKV_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      weights[v] = combine<kHow>(kAdds ? folded[v] : exp2<true>(folded[v]), weights[v]);
    }
  }
}

/// Finishes a block's logits in place, and keeps each row's largest.
struct LogitKeeper {
  template <int kRows>
  [[gnu::noinline]] void strip(int first, const PageView& page, Floats* block) {
    Floats page_tops[kRows];
    reader.finish(page, first, block + first * kPageVectors, page_tops);
    TIGHTKV_UNROLL
    for (int r = 0; r < kRows; ++r) tops[first + r] = max(page_tops[r], tops[first + r]);
  }

  LogitReader& reader;
  Floats* tops;
};

void weigh(const LaneFormat& format, std::span<const Page> pages, const QueryRows& queries,
           Reduction reduction, float* weights) {
  Scratch scratch;
  Prefetcher prefetcher;
  auto* logits = scratch.take<Floats>(pages.size() * kWeighRows * kPageVectors);
  for (int row = 0; row < queries.count; row += kWeighRows) {
    const int rows = std::min(kWeighRows, queries.count - row);
    const QueryRows few{queries.data + Index{row} * format.queries().width,
                        rows,
                        queries.oldest + row,
                        queries.newest + row,
                        queries.softcap,
                        queries.rope};
    Scratch own;
    LogitReader reader(format, few, prefetcher, own);
    Floats tops[kWeighRows];
    std::fill_n(tops, kWeighRows, splat(-kInfinity));
    LogitKeeper keeper{reader, tops};
    Index seen = 0;
    for (; seen < std::ssize(pages) && any_sees(few, pages[seen], 0, rows); ++seen) {
      if (seen + 1 < std::ssize(pages)) {
        const PageLayout next(format, pages[seen + 1]);
        prefetcher.aim({pages[seen + 1].data, format.latent ? next.bytes : next.keys.end});
      }
      const PageView page(format, pages[seen]);
      Floats* block = logits + seen * kWeighRows * kPageVectors;
      reader.open(page);
      reader.multiply(page, 0, rows, block);
      for_each_strip(0, rows,
                     [&]<int kRows>(int first) { keeper.strip<kRows>(first, page, block); });
    }
    float log_sums[kWeighRows]{};
    for (Index r = 0; r < rows; ++r) {
      log_sums[r] =
          (format.keys.bits == 0
               ? log_sum<true>
               : log_sum<false>)(logits + r * kPageVectors, seen, reduce<Reduction::kMax>(tops[r]),
                                 queries.rivals != nullptr ? queries.rivals[row + r] : -kInfinity);
    }
    (reduction == Reduction::kSum
         ? fold_weights<Reduction::kSum>
         : fold_weights<Reduction::kMax>)(logits, seen, rows, log_sums, as_vectors(weights));
  }
}
