// Quantizes a page. Tokens lie along the lanes throughout, so a token's sums are plain vector sums.

/// Rounds kLanes tokens, a column of `width` channels, to codes.
class ColumnRounder {
 public:
  /// Scales each token of `column` to a largest magnitude of 1, so that squares stay in range.
  ColumnRounder(Floats* column, int width, int bits)
      : column_(column), width_(width), middle_(middle_code(bits)) {
    Floats peak{};
    for (int i = 0; i < width; i += 2) peak = max(max(abs(column[i]), abs(column[i + 1])), peak);
    const Floats inverse = 1.0F / max(peak, splat(kTiny));
    Floats energy{};
    for (int i = 0; i < width; i += 2) {
      const Floats even = column[i] *= inverse;
      const Floats odd = column[i + 1] *= inverse;
      energy += mul_add(even, even, odd * odd);
    }
    peak_ = peak;
    energy_ = energy;
  }

  /// Writes the codes, and returns the tokens' scales.
  Floats round(const EncodeOptions& options, Floats* errors, Words* codes) const {
    if (options.gaussian_step == 0) return round_plainly(splat(middle_), codes);
    const Floats rms = max(sqrt(energy_ / static_cast<float>(width_)), splat(0x1p-20F));
    const Floats density = 1.0F / (rms * options.gaussian_step);  // Levels to a unit.
    if (options.feedback == nullptr) return round_plainly(best_density(density), codes);
    // The errors carried along widen the range to be covered.
    return round_with_feedback(density / 1.15F, options.feedback, errors, codes);
  }

 private:
  [[nodiscard]] TIGHTKV_INLINE Ints code_of(Floats x, Floats density) const {
    return round_to_ints(clamp(mul_add(x, density, splat(middle_)), 0, 2 * middle_));
  }

  [[nodiscard]] TIGHTKV_INLINE Floats level_of(Ints code) const {
    return to_floats(code) - middle_;
  }

  /// Tries the spacing that clips nothing, and a few near the best for a Gaussian. The best is the
  /// one whose levels leave the longest projection of the token.
  [[nodiscard]] Floats best_density(Floats gaussian) const {
    constexpr int kTries = 5;
    const Floats densities[kTries]{splat(middle_), gaussian * 0.92F, gaussian, gaussian * 1.08F,
                                   gaussian * 1.17F};
    Floats dots[kTries]{};
    Floats norms[kTries]{};
    for (int i = 0; i < width_; ++i) {
      const Floats size = abs(column_[i]);  // Levels are symmetric: 1/2, 3/2, ... `middle_`.
      TIGHTKV_UNROLL
      for (int t = 0; t < kTries; ++t) {
        const Floats below = mul_add(size, densities[t], splat(-0.5F));
        const Floats level = min(to_floats(round_to_ints(below)) + 0.5F, splat(middle_));
        dots[t] = mul_add(level, size, dots[t]);
        norms[t] = mul_add(level, level, norms[t]);
      }
    }
    Floats best = densities[0];
    Floats best_fit{};
    TIGHTKV_UNROLL
    for (int t = 0; t < kTries; ++t) {
      const Floats fit = dots[t] * dots[t] / norms[t];
      best = fit > best_fit ? densities[t] : best;
      best_fit = max(fit, best_fit);
    }
    return best;
  }

  /// The scale under which a token's product with its decoded self is its squared norm. The least
  /// squares scale would shrink every logit and every value a little, which hurts more.
  [[nodiscard]] Floats unbiased_scale(Floats dot) const {
    return dot > 0.0F ? max(peak_, splat(kTiny)) * (energy_ / dot) : Floats{};
  }

  Floats round_plainly(Floats density, Words* codes) const {
    Floats dot{};
    for (int i = 0; i < width_; ++i) {
      const Ints code = code_of(column_[i], density);
      codes[i] = Words(code);
      dot = mul_add(level_of(code), column_[i], dot);
    }
    return unbiased_scale(dot);
  }

  /// From the last channel to the first, each making up for the errors of those before it as far as
  /// typical queries can tell (GPTQ, Frantar et al. 2022, in the LDL form of Chee et al. 2023).
  Floats round_with_feedback(Floats density, const float* feedback, Floats* errors,
                             Words* codes) const {
    constexpr int kBatch = 8;  // Channels whose sums over the finished ones run side by side.
    const Floats step = 1.0F / density;
    Floats dot{};
    for (int first = width_ - kBatch; first >= 0; first -= kBatch) {
      const float* rows = feedback + Index{first} * width_;
      Floats targets[kBatch];
      std::copy_n(column_ + first, kBatch, targets);
      for (int done = first + kBatch; done < width_; ++done) {
        TIGHTKV_UNROLL
        for (Index i = 0; i < kBatch; ++i) {
          targets[i] = mul_add(errors[done], splat(rows[i * width_ + done]), targets[i]);
        }
      }
      TIGHTKV_UNROLL
      for (int i = kBatch - 1; i >= 0; --i) {
        const int channel = first + i;
        const Ints code = code_of(targets[i], density);
        codes[channel] = Words(code);
        dot = mul_add(level_of(code), column_[channel], dot);
        errors[channel] = column_[channel] - level_of(code) * step;
        TIGHTKV_UNROLL
        for (Index j = 0; j < i; ++j) {
          targets[j] = mul_add(errors[channel], splat(rows[j * width_ + channel]), targets[j]);
        }
      }
    }
    return unbiased_scale(dot);
  }

  const Floats* column_;
  int width_;
  float middle_;
  Floats peak_{};
  Floats energy_{};
};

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

  /// Returns the gains.
  Ints remove_from(Floats* column, const EncodeOptions& options) const {
    Floats dot{};
    for (int i = 0; i < width_; i += 2) {
      dot += mul_add(column[i], splat(dual_[i]), column[i + 1] * dual_[i + 1]);
    }
    Ints gains = round_to_ints(clamp(dot / peak_ / kGainUnit, -127, 127));
    if (options.gaussian_step == 0) gains = where_range_narrows(column, gains);
    const Floats factor = to_floats(gains) * -kGainUnit;
    for (int i = 0; i < width_; ++i) column[i] = mul_add(factor, splat(anchor_[i]), column[i]);
    return gains;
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

/// Loads and rotates all 64 slots, with zeros for the unused ones.
inline void load_rotated_columns(const PageView& open, Side side, Floats* columns) {
  const int width = side_of(open, side).width;
  // Another core may have written the page, and columns cross it in an order that no prefetcher
  // follows.
  const Index bytes = Index{open.capacity} * width * size_of(open.dtype);
  for (Index at = 0; at < bytes; at += 64)
    __builtin_prefetch(side_of(open, side).matrix + at, 0, 2);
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
    rotate<Shape::kColumn>(column, width, kHeadroom);
  }
}

void encode(const PageView& open, const PageView& sealed, Side side, const EncodeOptions& options) {
  const SideView& target = side_of(sealed, side);
  const int width = target.width;
  Scratch scratch;
  auto* columns = scratch.take<Floats>(Index{kPageVectors} * width);
  auto* errors = scratch.take<Floats>(width);
  auto* codes = scratch.take<Words>(width);
  auto* by_token = scratch.take<Words>(Index{kPageVectors} * width);  // [width / kLanes][64]

  load_rotated_columns(open, side, columns);
  if (!options.anchor_given) {
    store_mean(columns, width, open.count, scratch.take<float>(width), target.anchors);
  }
  const AnchorRemover anchor(target.anchors, width, scratch);
  for (int slot = 0; slot < kPageTokens; slot += kLanes) {
    Floats* column = columns + Index{slot / kLanes} * width;
    store_bytes(target.gains + slot, anchor.remove_from(column, options));
    const Floats scales = ColumnRounder(column, width, target.bits).round(options, errors, codes);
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
