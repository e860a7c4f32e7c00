// The attention weights themselves, for eviction policies. A row's weights are known only once all
// its logits are, so a few rows at a time keep theirs.

constexpr int kWeighRows = 12;

/// `logits`: [pages][kWeighRows][64]. Turns one row into softmax numerators; returns their sum.
inline float exponentiate_row(Floats* logits, Index pages, float top) {
  const Floats reference = splat(std::max(top, SoftmaxState::kEmpty));
  Floats sum{};
  for (Index page = 0; page < pages; ++page, logits += Index{kWeighRows} * kPageVectors) {
    TIGHTKV_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      logits[v] = exp2<true>(logits[v] - reference);
      sum += logits[v];
    }
  }
  return reduce<Reduction::kSum>(sum);
}

template <Reduction kHow>
void fold_weights(const Floats* numerators, Index pages, int rows, const float* shares,
                  Floats* weights) {
  for (Index page = 0; page < pages; ++page, weights += kPageVectors) {
    Floats folded[kPageVectors];
    std::copy_n(weights, kPageVectors, folded);
    for (Index r = 0; r < rows; ++r) {
      const Floats* row = numerators + (page * kWeighRows + r) * kPageVectors;
      TIGHTKV_UNROLL
      for (int v = 0; v < kPageVectors; ++v) {
        folded[v] = combine<kHow>(row[v] * shares[r], folded[v]);
      }
    }
    std::copy_n(folded, kPageVectors, weights);
  }
}

/// Finishes a block's logits in place, and keeps each row's largest.
struct LogitKeeper {
  template <int kRows>
  [[gnu::noinline]] void strip(int first, const PageView& page, Floats* block) {
    Floats* products = block + first * kPageVectors;
    Floats logits[kRows * kPageVectors];
    reader.finish<kRows>(page, first, products, logits);
    copy_vectors<kRows * kPageVectors>(logits, products);
    TIGHTKV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      tops[first + r] = max(page_max(logits + r * kPageVectors), tops[first + r]);
    }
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
    const QueryRows few{queries.data + Index{row} * format.keys.width,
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
    for (; seen < std::ssize(pages) && reader.any_sees(pages[seen], 0, rows); ++seen) {
      if (seen + 1 < std::ssize(pages)) prefetcher.aim_at_keys(format, pages[seen + 1]);
      const PageView page(format, pages[seen]);
      Floats* block = logits + seen * kWeighRows * kPageVectors;
      reader.open(page);
      reader.multiply(page, 0, rows, block);
      for_each_strip(keeper, 0, rows, page, block);
    }
    float shares[kWeighRows]{};
    for (Index r = 0; r < rows; ++r) {
      const float sum =
          exponentiate_row(logits + r * kPageVectors, seen, reduce<Reduction::kMax>(tops[r]));
      shares[r] = 1 / std::max(sum, kTiny);
    }
    (reduction == Reduction::kSum
         ? fold_weights<Reduction::kSum>
         : fold_weights<Reduction::kMax>)(logits, seen, rows, shares, as_vectors(weights));
  }
}
