// Attention over a run of pages, with an online softmax. Each page is read once for all the rows.

class Attention {
 public:
  Attention(const LaneFormat& format, const QueryRows& queries, const SoftmaxState& state,
            Scratch& scratch)
      : format_(format),
        state_(state),
        logits_(format, queries, prefetcher_, scratch),
        values_(scratch),
        block_(scratch.take<Floats>(kBlockRows * kPageVectors)),
        rounded_{scratch.take<std::int8_t>(kBlockRows * kPageTokens),
                 scratch.take<float>(kBlockRows), scratch.take<float>(kBlockRows)},
        sums_(scratch.zeros<Floats>(state.rows)),
        rotated_out_(format.values.bits == 0
                         ? nullptr
                         : scratch.zeros<float>(Index{state.rows} * state.width)) {}

  void run(std::span<const Page> pages) {
    for (std::size_t i = 0; i < pages.size(); ++i) {
      if (i % kTranslatedTogether == 0) translate_ahead(format_, pages.subspan(i));
      if (i + 1 < pages.size()) prefetcher_.aim(format_, pages[i + 1]);
      add_page(PageView(format_, pages[i]));
    }
    for (int row = 0; row < state_.rows; ++row) {
      state_.sum[row] += reduce<Reduction::kSum>(sums_[row]);
      if (!any_rotated_) continue;
      unrotate<Shape::kRow>(as_vectors(rotated_row(row)), state_.width, 1 / kHeadroom);
      add_scaled_row(state_.out_row(row), rotated_row(row), state_.width, 1);
    }
  }

  /// Turns the products of some rows of the block that starts at `block_row` into weights.
  template <int kRows>
  [[gnu::noinline]] void strip(int first, const PageView& page, int block_row) {
    const int row = block_row + first;
    Floats* products = block_ + first * kPageVectors;
    Floats weights[kRows * kPageVectors];
    logits_.finish<kRows>(page, row, products, weights);
    if (any_above_reference<kRows>(row, weights)) [[unlikely]] {
      copy_vectors<kRows * kPageVectors>(weights, products);
      raise_references(row, kRows, products);
      copy_vectors<kRows * kPageVectors>(products, weights);
    }
    if (page.values.bits == 0) {
      exponentiate<kRows, true>(row, weights);
      return copy_vectors<kRows * kPageVectors>(weights, products);
    }
    exponentiate<kRows, false>(row, weights);
    for (int id = 0; id < page.anchors; ++id) add_anchor<kRows>(id, row, weights);

    // The weights take over the tokens' scales, and are rounded to bytes.
    prefetcher_.tick();
    Floats peaks[kRows]{};
    TIGHTKV_UNROLL
    for (int i = 0; i < kRows * kPageVectors; ++i) {
      weights[i] *= values_.scales[i % kPageVectors];
      peaks[i / kPageVectors] = max(weights[i], peaks[i / kPageVectors]);
    }
    round_to_bytes(weights, kPageVectors, peaks, rounded_.from(first, kPageTokens));
  }

 private:
  /// A logit may pass the reference by this much before the sums are rescaled, which makes that
  /// rare.
  static constexpr float kSlack = 4;

  [[nodiscard]] float* rotated_row(Index row) const { return rotated_out_ + row * state_.width; }

  TIGHTKV_INLINE void add_page(const PageView& page) {
    logits_.open(page);
    if (page.values.bits != 0) {
      values_.open(page, page.values);
      any_rotated_ = true;
    }
    for (int row = 0; row < state_.rows; row += kBlockRows) {
      const int rows = std::min(kBlockRows, state_.rows - row);
      if (!logits_.any_sees(page, row, rows)) continue;
      logits_.multiply(page, row, rows, block_);
      for_each_strip(*this, 0, rows, page, row);
      if (page.values.bits != 0) {
        code_product<Side::kValues>({rounded_, page.values.words(), kPageTokens, state_.width,
                                     rotated_row(row), &prefetcher_},
                                    rows, page.values.bits);
      } else {
        float_product(
            {reinterpret_cast<float*>(block_), kPageTokens, page.values.matrix, state_.width,
             state_.out_row(row), state_.width, page.stop(), state_.width, true, &prefetcher_},
            rows, page.dtype);
      }
    }
  }

  template <int kRows>
  TIGHTKV_INLINE bool any_above_reference(int row, const Floats* logits) const {
    Floats excess{};
    TIGHTKV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      excess = max(page_max(logits + r * kPageVectors) - state_.reference[row + r], excess);
    }
    return any_greater(excess, splat(kSlack));
  }

  [[gnu::noinline]] void raise_references(int first, int rows, const Floats* logits) {
    for (int row = first; row < first + rows; ++row, logits += kPageVectors) {
      const float top = reduce<Reduction::kMax>(page_max(logits));
      if (top <= state_.reference[row]) continue;
      const float shrink = first_lane(exp2<true>(splat(state_.reference[row] - top)));
      state_.reference[row] = top;
      state_.sum[row] *= shrink;
      sums_[row] *= shrink;
      scale_row(state_.out_row(row), state_.width, shrink);
      if (any_rotated_) scale_row(rotated_row(row), state_.width, shrink);
    }
  }

  template <int kRows, bool kPrecise>
  TIGHTKV_INLINE void exponentiate(int row, Floats* weights) {
    prefetcher_.tick();
    TIGHTKV_UNROLL
    for (int r = 0; r < kRows; ++r, weights += kPageVectors) {
      const Floats reference = splat(state_.reference[row + r]);
      Floats sum{};
      TIGHTKV_UNROLL
      for (int v = 0; v < kPageVectors; ++v) {
        weights[v] = exp2<kPrecise>(weights[v] - reference);
        sum += weights[v];
      }
      sums_[row + r] += sum;
    }
  }

  template <int kRows>
  TIGHTKV_INLINE void add_anchor(int id, int row, const Floats* weights) {
    prefetcher_.tick();
    const Floats* gains = values_.gains(id);
    Floats shares[kRows]{};
    TIGHTKV_UNROLL
    for (int i = 0; i < kRows * kPageVectors; ++i) {
      shares[i / kPageVectors] =
          mul_add(weights[i], gains[i % kPageVectors], shares[i / kPageVectors]);
    }
    reduce_each<Reduction::kSum>(shares);
    const Index width = state_.width;
    const std::uint16_t* anchor = values_.anchor(id);
    float* out = rotated_row(row);
    for (Index first = 0; first < width; first += kGroupCodes) {
      TIGHTKV_UNROLL
      for (Index i = first; i < first + kGroupCodes; i += kLanes) {
        const Floats part = load_as<DType::kBFloat16>(anchor + i);
        TIGHTKV_UNROLL
        for (int r = 0; r < kRows; ++r) {
          store(out + r * width + i, mul_add(part, shares[r], load(out + r * width + i)));
        }
      }
    }
  }

  const LaneFormat& format_;
  SoftmaxState state_;
  Prefetcher prefetcher_;
  LogitReader logits_;
  SealedSide values_;
  Floats* block_;     // [kBlockRows][64]: products, then weights for exact values.
  ByteRows rounded_;  // [kBlockRows][64]: weights for sealed values.
  Floats* sums_;      // [rows]: lanes that add up to this run's part of the state's `sum`.
  float*
      rotated_out_;  // [rows][width]: the sealed pages' part of `out`, unrotated once at the end.
  bool any_rotated_ = false;
};

void attend(const LaneFormat& format, std::span<const Page> pages, const QueryRows& queries,
            const SoftmaxState& state) {
  Scratch scratch;
  Attention(format, queries, state, scratch).run(pages);
}
