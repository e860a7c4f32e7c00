// Quantizes a page. Tokens lie along the lanes throughout.

/// Stores the mean of a page's tokens, `columns`: [kPageVectors][width].
inline void store_mean(const Floats* columns, int width, int tokens, float* mean,
                       std::uint16_t* anchor) {
  const float share = 1 / static_cast<float>(tokens);
  for (int first = 0; first < width; first += 4) {
    Floats sums[4]{};
    for (Index vector = 0; vector < kPageVectors; ++vector) {
      for (int i = 0; i < 4; ++i) {
        sums[i] = mul_add(columns[vector * width + first + i], splat(share), sums[i]);
      }
    }
    reduce_each<Reduction::kSum>(sums);
    for (int i = 0; i < 4; ++i) mean[first + i] = first_lane(sums[i]);
  }
  for (int i = 0; i < width; i += kLanes) store_as(DType::kBFloat16, anchor + i, load(mean + i));
}

/// Takes from each token its multiple of the anchor. Both are used as stored, so that their
/// rounding ends up in the rest, and costs nothing.
class AnchorRemover {
 public:
  AnchorRemover(const std::uint16_t* stored, int width, Scratch& scratch)
      : width_(width), anchor_(scratch.take<float>(width)), dual_(scratch.take<float>(width)) {
    load_row(reinterpret_cast<const std::byte*>(stored), DType::kBFloat16, 1, width, anchor_);
    peak_ = std::max(largest_magnitude(anchor_, width), kTiny);
    std::copy_n(anchor_, width, dual_);
    scale_row(dual_, width, 1 / peak_);
    scale_row(dual_, width, 1 / std::max(sum_of_squares(dual_, width), 1.0F));
  }

  /// Stores the gains, and returns the largest magnitude that is left of each token.
  Floats remove_from(Floats* column, const EncodeOptions& options, std::int8_t* stored) const {
    const Floats dot =
        fold_column<Reduction::kSum>(width_, [&](int i, Floats sum) TIGHTKV_INLINE_LAMBDA {
          return mul_add(column[i], splat(dual_[i]), sum);
        });
    Ints gains = round_to_ints(clamp(dot / peak_ / kGainUnit, -127, 127));
    if (options.gaussian_step == 0) gains = where_range_narrows(column, gains);
    const Floats factor = to_floats(gains) * -kGainUnit;
    store_bytes(stored, gains);
    const float* anchor = anchor_;
    return fold_column<Reduction::kMax>(width_, [&](int i, Floats peak) TIGHTKV_INLINE_LAMBDA {
      return max(abs(column[i] = mul_add(factor, splat(anchor[i]), column[i])), peak);
    });
  }

 private:
  /// Levels that span a token's range gain nothing from an anchor that widens it, and the anchor's
  /// pattern would make the whole page's rounding errors alike, so that they add up.
  Ints where_range_narrows(const Floats* column, Ints gains) const {
    const Floats factor = to_floats(gains) * -kGainUnit;
    Floats before{};
    Floats after{};
    for (int i = 0; i < width_; ++i) {
      before = max(abs(column[i]), before);
      after = max(abs(mul_add(factor, splat(anchor_[i]), column[i])), after);
    }
    return after < before ? gains : Ints{};
  }

  int width_;
  float* anchor_;
  float* dual_;  // Its product with a token, over `peak_`, is the best gain.
  float peak_;
};

/// Loads, balances and rotates all 64 slots, with zeros for the unused ones.
inline void load_rotated_columns(const PageView& open, Side side, const std::int8_t* balance,
                                 Floats* columns) {
  const int width = side_of(open, side).width;
  prefetch_exact(open, side);
  float inverses[kMaxHeadDim];
  for (int i = 0; balance != nullptr && i < width; ++i)
    inverses[i] = 1 / balance_factor(balance[i]);
  for (int vector = 0; vector < kPageVectors; ++vector) {
    Floats* column = columns + Index{vector} * width;
    if (vector * kLanes >= open.count) {
      std::fill_n(column, width, Floats{});
      continue;
    }
    load_exact_column(open, side, vector * kLanes, column);
    if ((vector + 1) * kLanes > open.count) {
      const auto used = slots_of(vector) < static_cast<float>(open.count);
      for (int i = 0; i < width; ++i) column[i] = used ? column[i] : Floats{};
    }
    for (int i = 0; balance != nullptr && i < width; ++i) column[i] *= inverses[i];
    rotate<Shape::kColumn>(column, width, kHeadroom);
  }
}

void encode(const PageView& open, const PageView& sealed, Side side, const EncodeOptions& options) {
  const SideView& target = side_of(sealed, side);
  const int width = target.width;
  Scratch scratch;
  auto* columns = scratch.take<Floats>(Index{kPageVectors} * width);
  auto* codes = scratch.take<Words>(width);
  auto* by_token = scratch.take<Words>(Index{kPageVectors} * width);  // [width / kLanes][64]

  load_rotated_columns(open, side, target.balance, columns);
  if (!options.anchor_given) {
    store_mean(columns, width, open.count, scratch.take<float>(width), target.anchors);
  }
  const AnchorRemover anchor(target.anchors, width, scratch);
  for (int slot = 0; slot < kPageTokens; slot += kLanes) {
    Floats* column = columns + Index{slot / kLanes} * width;
    const Floats peak = anchor.remove_from(column, options, target.gains + slot);
    const Floats scales = ColumnRounder(column, peak, width, target.bits).round(options, codes);
    store_as(DType::kBFloat16, target.scales + slot, scales);
    if (side == Side::kKeys) {
      pack_codes(codes, width, target.bits, target.words() + slot, kPageTokens);
    } else {
      column_to_rows(codes, width, by_token + slot, 1, kPageTokens);
    }
  }
  if (side == Side::kKeys) return;
  for (int channel = 0; channel < width; channel += kLanes) {
    pack_codes(by_token + Index{channel / kLanes} * kPageTokens, kPageTokens, target.bits,
               target.words() + channel, width);
  }
}
