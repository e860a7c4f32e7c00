// The weighted sums of values, for panels of rows.

template <bool kFewBits>
using ValueDot = PanelDot<Side::kValues, kFewBits>;

/// Rounds four tokens' weights, times `density`, to the bytes of a word. Adding 2^23 leaves the
/// nearest integer in a float's low bits, and the 2^23 of the upper half cancels the lower's.
TIGHTKV_INLINE Words round_quad(const Floats* weights, Floats density) {
  constexpr float kRounder = 0x1p23F;
  constexpr float kCancels = 0x10000 - 0x4b00;
  const auto round_pair = [&](const Floats* pair, float start) TIGHTKV_INLINE_LAMBDA {
    const Floats high = mul_add(pair[1], density, splat(kRounder));
    return bits_of(
        mul_add(pair[0], density, mul_add(high, splat(256), splat(start - 255 * kRounder))));
  };
  return round_pair(weights, 0) + (round_pair(weights + 2, kCancels) << 16);
}

class PanelOutput {
 public:
  PanelOutput(const LaneFormat& format, const QueryRows& queries, Prefetcher& prefetcher,
              Scratch& scratch)
      : queries_(queries),
        width_(format.values.width),
        vectors_(ceil_div(queries.count, kLanes)),
        bits_(format.values.bits),
        prefetcher_(prefetcher),
        values_(scratch.take<std::uint32_t>(width_ * kPageTokens)),
        plain_(scratch.zeros<Floats>(vectors_ * width_)),
        rotated_(scratch.zeros<Floats>(bits_ != 0 ? vectors_ * width_ : 0)),
        level_offsets_(scratch.zeros<Floats>(vectors_)),
        anchors_{scratch.zeros<std::uint32_t>(kMaxAnchors * width_), kMaxAnchors,
                 static_cast<int>(width_)},
        shares_(scratch.zeros<Floats>(vectors_ * kMaxAnchors)),
        square_(scratch.take<Floats>(width_)) {
    for (RoundedWeights& slot : waiting_) {
      slot = {0, scratch.take<int>(vectors_), scratch.take<Floats>(vectors_),
              scratch.take<Words>(vectors_ * kQuads)};
    }
  }

  /// Call for each page. Rows see no token from slot `seen` on.
  TIGHTKV_INLINE void open(const PageView& page, int seen) {
    if (page.values.bits != 0) return take_anchors(page);
    if (multiplies_pairs(queries_, page)) {
      floats_ = {values_, round_up(seen, 2 * kDepthStep) / 2, static_cast<int>(width_)};
      lay_out_pairs(page.values.matrix, seen, width_, floats_, prefetcher_);
    } else {
      floats_ = {values_, round_up(seen, kDepthStep), static_cast<int>(width_)};
      lay_out_floats(page.values.matrix, page.dtype, seen, width_, floats_, prefetcher_);
    }
  }

  /// For values that are floats. Overwrites `weights`, [vectors][64].
  TIGHTKV_INLINE void add_floats(const PageView& page, Index first, int vectors, Floats* weights) {
    auto* rows = reinterpret_cast<Words*>(weights);
    const bool pairs = multiplies_pairs(queries_, page);
    for (Index v = 0; pairs && v < vectors; ++v) {
      pack_pairs(weights + v * kPageTokens, kPageTokens, 1, rows + v * kPageTokens);
    }
    (pairs ? panel_product<BFloat16Dot, AddSums>
           : panel_product<FloatDot, AddSums>)(rows, kPageTokens, vectors, floats_,
                                               {plain_ + first * width_, width_}, prefetcher_);
  }

  /// [page.anchors]: how much of each of this page's anchors a vector's rows get. 0 at first.
  [[nodiscard]] Floats* shares(Index vector) const {
    return shares_ + vector * kMaxAnchors + first_anchor_;
  }

  /// Keeps a vector's `weights`, [64], for `add_codes`. They include the tokens' scales.
  TIGHTKV_INLINE void round_weights(int slot, int vector, const Floats* weights, Floats peak) {
    using Multiplier = ValueDot<false>;
    RoundedWeights& kept = waiting_[slot];
    peak = max(peak, splat(2 * kTiny));
    const Floats density = Multiplier::kLargestWeight / peak;
    Words* bytes = kept.bytes + kept.count * kQuads;
    alignas(64) std::uint32_t ones[2 * kBlockColumns];
    std::fill_n(ones, 2 * kBlockColumns, kEveryByte);
    Ints totals[2]{};
    for (Index quad = 0; quad < kQuads; quad += 2, bytes += 2, weights += 2 * kQuadCodes) {
      Words two[]{round_quad(weights, density), round_quad(weights + kQuadCodes, density)};
      Multiplier::pair_up(two[0], two[1]);
      copy_vectors<2>(two, bytes);
      TIGHTKV_UNROLL
      for (int i = 0; i < 2; ++i) {  // Two columns of two words, or a word to each of two chains.
        totals[i] = Multiplier::add(totals[i], ones, i, two + (Multiplier::kWords == 1 ? i : 0));
      }
    }
    Multiplier::finish(totals[0], totals[1]);
    const Ints total = Multiplier::kWords == 1 ? totals[0] + totals[1] : totals[0];
    const Floats step = peak * (1 / Multiplier::kLargestWeight);
    level_offsets_[vector] += to_floats(total) * level_offset<Multiplier>(bits_) * step;
    kept.steps[kept.count] = step;
    kept.vectors[kept.count++] = vector;
  }

  [[nodiscard]] bool waits(int slot) const { return waiting_[slot].count != 0; }

  TIGHTKV_INLINE void add_codes(const std::uint32_t* words, int slot) {
    RoundedWeights& kept = waiting_[slot];
    const Operand codes{values_, kQuads, static_cast<int>(width_)};
    lay_out_codes<Side::kValues>(words, bits_, codes, prefetcher_);
    for (int first = 0, vectors = 0; first < kept.count; first += vectors) {
      vectors = next_tile_rows(kept.count - first, kPanelVectors);
      (bits_ < 8
           ? panel_product<ValueDot<true>, AddSteps>
           : panel_product<ValueDot<false>, AddSteps>)(kept.bytes + first * kQuads, kQuads, vectors,
                                                       codes,
                                                       {rotated_, width_, kept.vectors + first,
                                                        kept.steps + first},
                                                       prefetcher_);
    }
    kept.count = 0;
  }

  /// Multiplies all that a vector's rows have so far.
  void scale(int vector, Floats factor) {
    scale_vectors(plain_ + vector * width_, width_, factor);
    if (bits_ == 0) return;
    scale_vectors(rotated_ + vector * width_, width_, factor);
    scale_vectors(shares_ + Index{vector} * kMaxAnchors, kMaxAnchors, factor);
    level_offsets_[vector] *= factor;
    for (RoundedWeights& kept : waiting_) {
      for (int i = 0; i < kept.count; ++i) {
        if (kept.vectors[i] == vector) kept.steps[i] *= factor;
      }
    }
  }

  /// Adds it all to the rows of `state`.
  void finish(const SoftmaxState& state) {
    const bool any_rotated = anchor_count_ != 0;
    if (any_rotated) add_anchors();
    for (int vector = 0; vector < vectors_; ++vector) {
      Floats* sums = plain_ + vector * width_;
      if (any_rotated) {
        Floats* rotated = rotated_ + vector * width_;
        for (Index i = 0; i < width_; ++i) rotated[i] += level_offsets_[vector];
        unrotate<Shape::kColumn>(rotated, state.width, 1 / kHeadroom);
        for (Index i = 0; i < width_; ++i) sums[i] += rotated[i];
      }
      column_to_rows(sums, state.width, square_, width_ / kLanes, 1);
      const LaneRows rows(vector, state.rows);
      add_scaled_row(state.out_row(rows.first), reinterpret_cast<float*>(square_),
                     rows.count * state.width, 1);
    }
  }

 private:
  static constexpr Index kQuads = kPageTokens / kQuadCodes;

  /// Of the vectors whose rows need a page's codes.
  struct RoundedWeights {
    int count;
    int* vectors;
    Floats* steps;
    Words* bytes;  // [count][kQuads]
  };

  /// Anchors wait until there are enough for a product.
  TIGHTKV_INLINE void take_anchors(const PageView& page) {
    if (anchor_count_ + page.anchors > kMaxAnchors) add_anchors();
    first_anchor_ = anchor_count_;
    for (Index id = 0; id < page.anchors; ++id, ++anchor_count_) {
      for (Index i = 0; i < width_; i += kLanes) {
        store(anchors_.at(anchor_count_, i),
              load_as<DType::kBFloat16>(page.values.anchors + id * width_ + i));
      }
    }
  }

  void add_anchors() {
    for (Index first = 0; first < vectors_; first += kPanelVectors) {
      panel_product<FloatDot, AddSums>(reinterpret_cast<Words*>(shares_) + first * kMaxAnchors,
                                       kMaxAnchors,
                                       std::min<Index>(kPanelVectors, vectors_ - first), anchors_,
                                       {rotated_ + first * width_, width_}, prefetcher_);
    }
    std::fill_n(shares_, vectors_ * kMaxAnchors, Floats{});
    anchor_count_ = 0;
  }

  const QueryRows& queries_;
  Index width_;
  Index vectors_;
  int bits_;
  Prefetcher& prefetcher_;
  std::uint32_t* values_;  // Room for a page's.
  Operand floats_{};
  Floats* plain_;          // [vectors][width]: from values that are floats.
  Floats* rotated_;        // [vectors][width]: from sealed values, unrotated at the end.
  Floats* level_offsets_;  // [vectors]: what each channel of `rotated_` still lacks.
  Operand anchors_;
  Floats* shares_;  // [vectors][kMaxAnchors]
  Floats* square_;  // [kLanes][width / kLanes]
  int anchor_count_ = 0;
  int first_anchor_ = 0;  // Of the current page.
  RoundedWeights waiting_[kWaitingSlots]{};
};
