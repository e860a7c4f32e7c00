// Attention for few rows, as in decoding. A page's tokens lie along the lanes, and rows are taken a
// strip at a time. Each page is read once for all the rows.

class StripAttention {
 public:
  StripAttention(const LaneFormat& format, const QueryRows& queries, const SoftmaxState& state,
                 Scratch& scratch)
      : format_(format),
        queries_(queries),
        state_(state),
        logits_(format, queries, prefetcher_, scratch),
        values_(scratch),
        block_(scratch.take<Floats>(Index{kBlockRows} * kPageVectors)),
        scaled_(scratch.take<Floats>(Index{state.rows} * kPageVectors)),
        peaks_(scratch.take<Floats>(state.rows)),
        rounded_{scratch.take<std::int8_t>(Index{kWaitingSlots} * state.rows * kPageTokens),
                 scratch.zeros<float>(kWaitingSlots * state.rows),
                 scratch.take<std::uint32_t>(kWaitingSlots * state.rows)},
        sums_(scratch.zeros<Floats>(state.rows)),
        lacking_(scratch.zeros<float>(state.rows)),
        rotated_out_(format.values.bits == 0
                         ? nullptr
                         : scratch.zeros<float>(Index{state.rows} * state.width)) {}

  void run(std::span<const Page> pages) {
    walk_pages(format_, pages, prefetcher_, *this);
    for (int row = 0; row < state_.rows; ++row) {
      state_.sum[row] += reduce<Reduction::kSum>(sums_[row]);
      if (!any_rotated_) continue;
      for (Index i = 0; i < state_.width / kLanes; ++i)
        as_vectors(rotated_row(row))[i] += lacking_[row];
      unrotate<Shape::kRow>(as_vectors(rotated_row(row)), state_.width, 1 / kHeadroom);
      add_scaled_row(state_.out_row(row), rotated_row(row), state_.width, 1);
    }
  }

  /// See walk_pages.
  TIGHTKV_INLINE bool weigh(const PageView& page, Index index, int slot) {
    page_index_ = index;
    prefetcher_.tick();
    logits_.open(page);
    const bool coded = page.values.bits != 0;
    if (coded) values_.open(page, page.values);
    any_rotated_ = any_rotated_ || coded;
    needs_codes_ = coded && queries_.skip_share == 0;
    for (int row = 0; row < state_.rows; row += kBlockRows) {
      const int rows = std::min(kBlockRows, state_.rows - row);
      if (!any_sees(queries_, page, row, rows)) {
        std::fill_n(scaled_of(row), rows * kPageVectors, Floats{});
        std::fill_n(peaks_ + row, rows, Floats{});
        continue;
      }
      logits_.multiply(page, row, rows, block_);
      const bool plain = coded && logits_.is_plain(page);
      for_each_strip(0, rows, [&]<int kRows>(int first) TIGHTKV_INLINE_LAMBDA {
        Floats* products = block_ + first * kPageVectors;
        if (!plain || !weigh_plain_strip<kRows>(row + first, products))
          weigh_strip<kRows>(page, row + first, products);
      });
      if (coded) continue;
      float_product(
          {reinterpret_cast<float*>(block_), kPageTokens, page.values.matrix, state_.width,
           state_.out_row(row), state_.width, page.stop(), state_.width, true, &prefetcher_},
          rows, page.dtype);
    }
    if (!needs_codes_) return false;
    for_each_strip(0, state_.rows, [&]<int kRows>(int row) TIGHTKV_INLINE_LAMBDA {
      round_strip<kRows>(slot, row);
    });
    return true;
  }

  TIGHTKV_INLINE void add_codes(const std::uint32_t* words, int slot) {
    code_product<Side::kValues>(
        {rounded(slot, 0), words, kPageTokens, state_.width, rotated_out_, &prefetcher_},
        state_.rows, format_.values.bits);
  }

 private:
  [[nodiscard]] float* rotated_row(Index row) const { return rotated_out_ + row * state_.width; }
  [[nodiscard]] Floats* scaled_of(Index row) const { return scaled_ + row * kPageVectors; }

  [[nodiscard]] ByteRows rounded(Index slot, Index row) const {
    return rounded_.from<Side::kValues>(slot * state_.rows + row);
  }

  /// Most pages are plain, and stay near the reference. For those, one pass does it all. For any
  /// other, it returns false, and has changed nothing that lasts.
  template <int kRows>
  [[gnu::noinline]] bool weigh_plain_strip(int row, const Floats* products) {
    Floats dots[kRows];
    logits_.anchor_dots(0, row, dots);
    const Floats* gains = values_.gains(0);
    Floats* scaled = scaled_of(row);
    Floats page_sums[kRows]{};
    Floats shares[kRows]{};
    Floats top{};
    TIGHTKV_UNROLL
    for (Index r = 0; r < kRows; ++r) {
      if (r % 2 == 0) prefetcher_.tick();
      const Floats base = splat(-state_.reference[row + r]);
      Floats peak{};
      TIGHTKV_PRAGMA(GCC unroll 4)
      for (Index v = 0; v < kPageVectors; ++v) {
        const Floats exponent =
            logits_.plain_logit(v, products[r * kPageVectors + v], dots[r], base);
        top = max(exponent, top);
        const Floats weight = rough_exp2(exponent);
        page_sums[r] += weight;
        shares[r] = mul_add(weight, gains[v], shares[r]);
        peak = max(scaled[r * kPageVectors + v] = weight * values_.scales[v], peak);
      }
      peaks_[row + r] = peak;
    }
    if (any_greater(top, splat(kSlack))) return false;
    TIGHTKV_UNROLL
    for (int r = 0; r < kRows; ++r) sums_[row + r] += page_sums[r];
    note_page_sums(row, page_sums);
    add_anchor(0, row, shares);
    if (!needs_codes_) needs_codes_ = any_matters(row, page_sums);
    return true;
  }

  /// Turns some rows' products into `weights`, in place.
  template <int kRows>
  [[gnu::noinline]] void weigh_strip(const PageView& page, int row, Floats* weights) {
    Floats tops[kRows];
    logits_.finish(page, row, weights, tops);
    Floats excess{};
    TIGHTKV_UNROLL
    for (int r = 0; r < kRows; ++r) excess = max(tops[r] - state_.reference[row + r], excess);
    if (any_greater(excess, splat(kSlack))) [[unlikely]] {
      TIGHTKV_UNROLL
      for (int r = 0; r < kRows; ++r) raise_reference(row + r, reduce<Reduction::kMax>(tops[r]));
    }
    Floats page_sums[kRows]{};
    if (page.values.bits == 0) {
      exponentiate<true>(row, weights, page_sums);
      return note_page_sums(row, page_sums);
    }
    exponentiate<false>(row, weights, page_sums);
    note_page_sums(row, page_sums);
    for (int id = 0; id < page.anchors; ++id) {
      const Floats* gains = values_.gains(id);
      Floats shares[kRows]{};
      for_each_element<kRows>(weights, [&](Index r, Index v, Floats x) TIGHTKV_INLINE_LAMBDA {
        shares[r] = mul_add(x, gains[v], shares[r]);
      });
      add_anchor(id, row, shares);
    }
    Floats peaks[kRows]{};
    Floats* scaled = scaled_of(row);
    for_each_element<kRows>(weights, [&](Index r, Index v, Floats x) TIGHTKV_INLINE_LAMBDA {
      peaks[r] = max(scaled[r * kPageVectors + v] = x * values_.scales[v], peaks[r]);
    });
    copy_vectors<kRows>(peaks, peaks_ + row);
    if (!needs_codes_) needs_codes_ = any_matters(row, page_sums);
  }

  template <int kRows>
  TIGHTKV_INLINE void note_page_sums(int row, const Floats (&page_sums)[kRows]) const {
    if (queries_.page_weights.data == nullptr) [[likely]]
      return;
    Floats copy[kRows];  // So that the sums may stay in registers.
    copy_vectors<kRows>(page_sums, copy);
    note_rows(row, kRows, copy);
  }

  [[gnu::noinline]] void note_rows(int first, int rows, const Floats* page_sums) const {
    for (int r = 0; r < rows; ++r) {
      queries_.page_weights.note(page_index_, first + r, reduce<Reduction::kSum>(page_sums[r]),
                                 state_.reference[first + r]);
    }
  }

  template <int kRows>
  TIGHTKV_INLINE bool any_matters(int row, Floats (&page_sums)[kRows]) const {
    const float share = queries_.skip_share;
    TIGHTKV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      page_sums[r] -= (sums_[row + r] + state_.sum[row + r] * (1.0F / kLanes)) * share;
    }
    reduce_each<Reduction::kSum>(page_sums);
    TIGHTKV_UNROLL
    for (int r = 1; r < kRows; ++r) page_sums[0] = max(page_sums[r], page_sums[0]);
    return first_lane(page_sums[0]) > 0;
  }

  template <int kRows>
  [[gnu::noinline]] void round_strip(int slot, int row) {
    prefetcher_.tick();
    Floats peaks[kRows];
    copy_vectors<kRows>(peaks_ + row, peaks);
    round_weights(scaled_of(row), peaks, format_.values.bits, rounded(slot, row), lacking_ + row);
  }

  [[gnu::noinline]] void raise_reference(int row, float top) {
    if (top <= state_.reference[row]) return;
    const Floats shrink = exp2<true>(splat(state_.reference[row] - top));
    state_.reference[row] = top;
    state_.sum[row] *= first_lane(shrink);
    sums_[row] *= shrink;
    lacking_[row] *= first_lane(shrink);
    scale_row(state_.out_row(row), state_.width, first_lane(shrink));
    if (any_rotated_) scale_row(rotated_row(row), state_.width, first_lane(shrink));
    for (int slot = 0; slot < kWaitingSlots; ++slot)
      *rounded(slot, row).steps *= first_lane(shrink);
  }

  template <bool kPrecise, int kRows>
  TIGHTKV_INLINE void exponentiate(int row, Floats* weights, Floats (&page_sums)[kRows]) {
    prefetcher_.tick();
    TIGHTKV_UNROLL
    for (int r = 0; r < kRows; ++r, weights += kPageVectors) {
      if (r == 2) prefetcher_.tick();
      const Floats reference = splat(state_.reference[row + r]);
      TIGHTKV_PRAGMA(GCC unroll 4)
      for (int v = 0; v < kPageVectors; ++v) {
        const Floats exponent = weights[v] - reference;
        page_sums[r] += weights[v] = kPrecise ? exp2<true>(exponent) : rough_exp2(exponent);
      }
      sums_[row + r] += page_sums[r];
    }
  }

  template <int kRows>
  TIGHTKV_INLINE void add_anchor(int id, int row, Floats (&shares)[kRows]) {
    prefetcher_.tick();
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
  const QueryRows& queries_;
  SoftmaxState state_;
  Prefetcher prefetcher_;
  LogitReader logits_;
  SealedSide values_;
  Floats* block_;       // [kBlockRows][64]: products, and then perhaps weights.
  Floats* scaled_;      // [rows][64]: weights times their tokens' scales.
  Floats* peaks_;       // [rows]: lanes that reach the largest of those.
  ByteRows rounded_;    // [kWaitingSlots][rows][64]: weights for codes.
  Floats* sums_;        // [rows]: lanes that add up to this run's part of the state's `sum`.
  float* lacking_;      // [rows]: what each channel of `rotated_out_` still lacks.
  float* rotated_out_;  // [rows][width]: the sealed pages' part of `out`, unrotated at the end.
  bool any_rotated_ = false;
  bool needs_codes_ = false;  // Of the page being weighed, like the next.
  Index page_index_ = 0;
};
