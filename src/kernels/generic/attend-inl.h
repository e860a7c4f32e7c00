// Attention over a run of pages, with an online softmax. Each page is read once for all the rows.

class Attention {
 public:
  Attention(const LaneFormat& format, const QueryRows& queries, const SoftmaxState& state,
            Scratch& scratch)
      : format_(format),
        state_(state),
        logits_(format, queries, prefetcher_, scratch),
        values_(state.width, scratch),
        sums_(scratch.zeros<Floats>(state.rows)),
        rotated_out_(format.values.bits == 0
                         ? nullptr
                         : scratch.zeros<float>(Index{state.rows} * state.width)) {}

  void run(std::span<const Page> pages) {
    for (std::size_t i = 0; i < pages.size(); ++i) {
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

 private:
  /// A logit may pass the reference by this much before the sums are rescaled, which makes that
  /// rare.
  static constexpr float kSlack = 4;

  [[nodiscard]] float* rotated_row(Index row) const { return rotated_out_ + row * state_.width; }
  Floats* weights_of(Index r) { return weights_ + r * kPageVectors; }

  TIGHTKV_INLINE void add_page(const PageView& page) {
    logits_.open(page);
    if (page.values.bits != 0) values_.open(page, page.values);
    auto* weights = reinterpret_cast<float*>(weights_);
    for (int row = 0; row < state_.rows; row += kBlockRows) {
      const int rows = std::min(kBlockRows, state_.rows - row);
      if (!logits_.any_sees(page, row, rows)) continue;
      logits_.read(page, row, rows, weights);
      if (page.values.bits != 0) {
        exponentiate<false>(row, rows);
        add_sealed_values(page, row, rows);
      } else {
        exponentiate<true>(row, rows);
        float_product({weights, kPageTokens, page.values.matrix, state_.width, state_.out_row(row),
                       state_.width, page.count, state_.width, true, &prefetcher_},
                      rows, page.dtype);
      }
    }
  }

  [[gnu::noinline]] void raise_reference(int row, float logit) {
    const float shrink = std::exp2(state_.reference[row] - logit);
    const float factor = state_.reference[row] - logit < kLeastExponent ? 0 : shrink;
    state_.reference[row] = logit;
    state_.sum[row] *= factor;
    sums_[row] *= factor;
    scale_row(state_.out_row(row), state_.width, factor);
    if (any_rotated_) scale_row(rotated_row(row), state_.width, factor);
  }

  /// Turns the logits into weights.
  template <bool kPrecise>
  TIGHTKV_INLINE void exponentiate(int row, int rows) {
    for (int r = 0; r < rows; ++r) {
      prefetcher_.tick();
      Floats* weights = weights_of(r);
      Floats top = weights[0];
      TIGHTKV_UNROLL
      for (int v = 1; v < kPageVectors; ++v) top = max(weights[v], top);
      if (any_greater(top, splat(state_.reference[row + r] + kSlack))) [[unlikely]] {
        raise_reference(row + r, reduce<Reduction::kMax>(top));
      }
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

  TIGHTKV_INLINE void add_sealed_values(const PageView& page, int row, int rows) {
    any_rotated_ = true;
    for (int id = 0; id < page.anchors; ++id) add_anchor(id, row, rows);

    // The weights take over the tokens' scales, and are rounded to bytes.
    const Floats* scales = values_.scales;
    for (int r = 0; r < rows; ++r) {
      Floats* weights = weights_of(r);
      Floats top{};
      TIGHTKV_UNROLL
      for (int v = 0; v < kPageVectors; ++v) {
        weights[v] *= scales[v];
        top = max(weights[v], top);
      }
      partial_[r] = top;
    }
    reduce_each<Reduction::kMax>(partial_, rows, totals_);
    for (Index r = 0; r < rows; ++r) {
      prefetcher_.tick();
      partial_[r] = round_to_bytes(reinterpret_cast<float*>(weights_of(r)), kPageTokens, totals_[r],
                                   bytes_ + r * kPageTokens, steps_[r]);
    }
    reduce_each<Reduction::kSum>(partial_, rows, totals_);
    code_product<Side::kValues>({{bytes_, steps_, totals_},
                                 page.values.words(),
                                 kPageTokens,
                                 state_.width,
                                 rotated_row(row),
                                 &prefetcher_},
                                rows, page.values.bits);
  }

  TIGHTKV_INLINE void add_anchor(int id, int row, int rows) {
    const Floats* gains = values_.gains(id);
    for (int r = 0; r < rows; ++r) {
      Floats sum{};
      TIGHTKV_UNROLL
      for (int v = 0; v < kPageVectors; ++v) sum = mul_add(weights_of(r)[v], gains[v], sum);
      partial_[r] = sum;
    }
    prefetcher_.tick();
    reduce_each<Reduction::kSum>(partial_, rows, totals_);
    for (int r = 0; r < rows; ++r) {
      add_scaled_row(rotated_row(row + r), values_.anchor(id), state_.width, totals_[r]);
    }
  }

  Floats weights_[kBlockRows * kPageVectors]{};
  Floats partial_[kBlockRows]{};
  alignas(64) std::int8_t bytes_[kBlockRows * kPageTokens]{};
  float steps_[kBlockRows]{};
  float totals_[kBlockRows]{};
  const LaneFormat& format_;
  SoftmaxState state_;
  Prefetcher prefetcher_;
  LogitReader logits_;
  SealedSide values_;
  Floats* sums_;  // [rows]: lanes that add up to this run's part of the state's `sum`.
  float*
      rotated_out_;  // [rows][width]: the sealed pages' part of `out`, unrotated once at the end.
  bool any_rotated_ = false;
};

void attend(const LaneFormat& format, std::span<const Page> pages, const QueryRows& queries,
            const SoftmaxState& state) {
  Scratch scratch;
  Attention(format, queries, state, scratch).run(pages);
}
