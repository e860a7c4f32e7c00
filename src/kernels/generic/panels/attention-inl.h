// Attention for many rows, as in reading a prompt. Each page is unpacked once for all of them.

class PanelAttention {
 public:
  PanelAttention(const LaneFormat& format, const QueryRows& queries, const SoftmaxState& state,
                 Scratch& scratch)
      : format_(format),
        queries_(queries),
        state_(state),
        vectors_(ceil_div(state.rows, kLanes)),
        logits_(format, queries, prefetcher_, scratch),
        output_(format, queries, prefetcher_, scratch),
        references_(scratch.take<Floats>(vectors_)),
        sums_(scratch.take<Floats>(vectors_)),
        weights_(scratch.take<Floats>(Index{kPanelVectors} * kPageTokens)) {
    for (int vector = 0; vector < vectors_; ++vector) {
      const LaneRows rows(vector, state.rows);
      references_[vector] = rows.gather([&](Index row) { return state.reference[row]; });
      sums_[vector] = rows.gather([&](Index row) { return state.sum[row]; });
    }
  }

  void run(std::span<const Page> pages) {
    walk_pages(format_, pages, prefetcher_, *this);
    for (int row = 0; row < state_.rows; ++row) {
      const float reference = reinterpret_cast<float*>(references_)[row];
      if (state_.sum[row] != 0 && reference != state_.reference[row]) {
        const Floats shrink = exp2<true>(splat(state_.reference[row] - reference));
        scale_row(state_.out_row(row), state_.width, first_lane(shrink));
      }
      state_.reference[row] = reference;
      state_.sum[row] = reinterpret_cast<float*>(sums_)[row];
    }
    output_.finish(state_);
  }

  /// See walk_pages.
  TIGHTKV_INLINE bool weigh(const PageView& page, Index index, int slot) {
    page_index_ = index;
    const int seen = logits_.slots_seen(page, state_.rows - 1);
    if (seen == page.start) return false;
    logits_.open(page);
    output_.open(page, seen);
    if (page.values.bits != 0) values_.open(page.values);
    for (int first = 0, vectors = 0; first < vectors_; first += vectors) {
      vectors = next_tile_rows(vectors_ - first, kPanelVectors);
      const int rows = std::min(vectors * kLanes, state_.rows - first * kLanes);
      if (!any_sees(queries_, page, first * kLanes, rows)) continue;
      logits_.multiply(page, first, vectors);
      if (page.values.bits != 0) {
        for (int vector = first; vector < first + vectors; ++vector)
          weigh_sealed(page, slot, vector);
        continue;
      }
      for (int v = 0; v < vectors; ++v) weigh_exact(page, first + v, weights_ + v * kPageTokens);
      output_.add_floats(page, first, vectors, weights_);
    }
    return output_.waits(slot);
  }

  TIGHTKV_INLINE void add_codes(const std::uint32_t* words, int slot) {
    output_.add_codes(words, slot);
  }

 private:
  /// What a vector's rows give a sealed page.
  struct PageWeight {
    Floats top{};  // The largest exponent, or 0.
    Floats sum{};
    Floats share{};  // Of the anchor, if there is only one.
    Floats peak{};   // What rounds to the largest byte.
  };

  /// Leaves in `weights_` the weights times the tokens' scales.
  template <class Exponents>
  TIGHTKV_INLINE PageWeight exponentiate(const Exponents& exponent_of) {
    prefetcher_.tick();
    PageWeight page;
    Floats* scaled = weights_;
    TIGHTKV_PRAGMA(GCC unroll 2)
    for (int slot = 0; slot < kPageTokens; slot += 2) {
      Floats pair[2];
      TIGHTKV_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Floats exponent = exponent_of(slot + i);
        page.top = max(exponent, page.top);
        const Floats weight = rough_exp2(exponent);
        page.sum += weight;
        page.share = mul_add(weight, splat(values_.gains[slot + i]), page.share);
        scaled[slot + i] = pair[i] = weight * values_.scales[slot + i];
      }
      page.peak =
          max(ValueDot<false>::kBoundsPairs ? pair[0] + pair[1] : max(pair[0], pair[1]), page.peak);
    }
    return page;
  }

  [[gnu::noinline]] void weigh_sealed(const PageView& page, int slot, int vector) {
    const LaneRows rows(vector, state_.rows);
    PageWeight weight;
    // Most pages are plain, and stay near the reference. For those, one pass does it all.
    const bool plain = logits_.is_plain(page, rows);
    if (plain) weight = exponentiate(logits_.sealed(vector, references_[vector]));
    if (!plain || any_greater(weight.top, splat(kSlack))) [[unlikely]] {
      Floats* logits = weights_ + kPageTokens;
      const Floats reference = finish_logits(page, vector, logits);
      weight = exponentiate([&](int at) TIGHTKV_INLINE_LAMBDA { return logits[at] - reference; });
      for (int at = page.start; page.anchors > 1 && at < page.stop(); ++at) {
        output_.shares(vector)[page.anchor_ids[at]] +=
            rough_exp2(logits[at] - reference) * values_.gains[at];
      }
    }
    if (page.anchors == 1) *output_.shares(vector) = weight.share;
    sums_[vector] += weight.sum;
    if (queries_.page_weights.data != nullptr) note_page_sums(vector, weight.sum);
    if (any_greater(weight.sum, sums_[vector] * queries_.skip_share)) {
      output_.round_weights(slot, vector, weights_, weight.peak);
    }
  }

  [[gnu::noinline]] void weigh_exact(const PageView& page, int vector, Floats* weights) {
    const Floats reference = finish_logits(page, vector, weights);
    Floats sums[2]{};
    for (int slot = 0; slot < kPageTokens; slot += 2) {
      TIGHTKV_UNROLL
      for (int i = 0; i < 2; ++i)
        sums[i] += weights[slot + i] = exp2<true>(weights[slot + i] - reference);
    }
    sums_[vector] += sums[0] + sums[1];
    if (queries_.page_weights.data != nullptr) note_page_sums(vector, sums[0] + sums[1]);
  }

  [[gnu::noinline]] void note_page_sums(int vector, Floats page_sums) const {
    const LaneRows rows(vector, state_.rows);
    float sums[kLanes];
    store(sums, page_sums);
    for (int row = rows.first; row < rows.first + rows.count; ++row) {
      queries_.page_weights.note(page_index_, row, sums[row - rows.first],
                                 reinterpret_cast<float*>(references_)[row]);
    }
  }

  /// Writes `logits`, [64], and returns a reference that suits them.
  Floats finish_logits(const PageView& page, int vector, Floats* logits) {
    logits_.finish(page, vector, logits);
    Floats& reference = references_[vector];
    Floats tops[]{reference, reference};
    for (int slot = 0; slot < kPageTokens; slot += 2) {
      tops[0] = max(logits[slot], tops[0]);
      tops[1] = max(logits[slot + 1], tops[1]);
    }
    const Floats top = max(tops[0], tops[1]);
    if (!any_greater(top - reference, splat(kSlack))) return reference;
    const Floats shrink = top > reference ? exp2<true>(reference - top) : splat(1);
    sums_[vector] *= shrink;
    output_.scale(vector, shrink);
    return reference = top;
  }

  const LaneFormat& format_;
  const QueryRows& queries_;
  SoftmaxState state_;
  int vectors_;
  Prefetcher prefetcher_;
  PanelLogits logits_;
  PanelOutput output_;
  TokenFactors values_{};
  Floats* references_;  // [vectors]
  Floats* sums_;        // [vectors], with what the state had before.
  Floats* weights_;     // [kPanelVectors][64]
  Index page_index_ = 0;
};
