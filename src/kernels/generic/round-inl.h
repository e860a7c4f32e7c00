// Chooses codes and scales. Tokens lie along the lanes, so a token's sums are plain vector sums.

/// Folds `step(channel, so far)` over a column, in several chains that do not wait for each other.
template <Reduction kHow, class Step>
TIGHTKV_INLINE Floats fold_column(int width, const Step& step) {
  constexpr int kChains = 4;
  Floats chains[kChains]{};
  for (int first = 0; first < width; first += kChains) {
    TIGHTKV_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = step(first + i, chains[i]);
  }
  return combine<kHow>(combine<kHow>(chains[0], chains[1]), combine<kHow>(chains[2], chains[3]));
}

/// Rounds kLanes tokens, a column of `width` channels, to codes.
class ColumnRounder {
 public:
  /// Scales each token of `column` from its largest magnitude, `peak`, to 1, so that squares stay
  /// in range.
  ColumnRounder(Floats* column, Floats peak, int width, int bits)
      : column_(column), width_(width), middle_(middle_code(bits)), peak_(peak) {
    const Floats inverse = 1.0F / max(peak_, splat(kTiny));
    energy_ = fold_column<Reduction::kSum>(width, [&](int i, Floats sum) TIGHTKV_INLINE_LAMBDA {
      const Floats x = column[i] *= inverse;
      return mul_add(x, x, sum);
    });
  }

  /// Writes the codes, and returns the tokens' scales.
  Floats round(const EncodeOptions& options, Words* codes) const {
    if (options.gaussian_step == 0) return round_plainly(splat(middle_), codes);
    const Floats rms = max(sqrt(energy_ / static_cast<float>(width_)), splat(0x1p-20F));
    // The step lies midway between what a token's mean square asks for and what its peak does.
    const float gaussian_peak = std::sqrt(2 * std::log(static_cast<float>(width_))) - 0.29F;
    const Floats step = sqrt(rms / gaussian_peak) * options.gaussian_step;
    if (options.feedback == nullptr) return round_plainly(best_density(1.0F / step), codes);
    // The errors carried along widen the range, and the more so the fewer the levels.
    const float widening = 0.9F + 0.12F * options.gaussian_step;
    return round_with_feedback(step * widening, options.feedback, codes);
  }

 private:
  static constexpr int kSteps = 4;  // Tried for each token, with feedback.

  [[nodiscard]] TIGHTKV_INLINE Ints code_of(Floats x, Floats density) const {
    return round_to_ints(clamp(mul_add(x, density, splat(middle_)), 0, 2 * middle_));
  }

  [[nodiscard]] TIGHTKV_INLINE Floats level_of(Ints code) const {
    return to_floats(code) - middle_;
  }

  /// Tries the spacing that clips nothing, and two near the `likely` one. The best is the one whose
  /// levels leave the longest projection of the token.
  [[nodiscard]] Floats best_density(Floats likely) const {
    constexpr int kTries = 3;
    const Floats densities[kTries]{splat(middle_), likely * 0.98F, likely * 1.07F};
    // Levels are symmetric, and twice one is odd. Floats from 2^24 on are even, so adding this and
    // taking it off again rounds to an odd number, from a half on.
    constexpr float kOddRounder = 0x1p24F - 1;
    const Floats twice[kTries]{densities[0] * 2, densities[1] * 2, densities[2] * 2};
    const Floats least = 0.51F / min(twice[0], twice[1]);
    Floats dots[kTries]{};
    Floats norms[kTries]{};
    TIGHTKV_PRAGMA(GCC unroll 2)
    for (int i = 0; i < width_; ++i) {
      const Floats size = abs(column_[i]);
      const Floats raised = max(size, least);
      TIGHTKV_UNROLL
      for (int t = 0; t < kTries; ++t) {
        Floats level = mul_add(raised, twice[t], splat(kOddRounder)) - kOddRounder;
        if (t != 0) level = min(level, splat(2 * middle_));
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
    const ColumnRounder self = *this;  // Which storing a code cannot change.
    return unbiased_scale(
        fold_column<Reduction::kSum>(width_, [&](int i, Floats dot) TIGHTKV_INLINE_LAMBDA {
          const Floats x = self.column_[i];
          const Ints code = self.code_of(x, density);
          codes[i] = Words(code);
          return mul_add(self.level_of(code), x, dot);
        }));
  }

  /// Adds one channel's `errors`, [kSteps], to the `targets` of so many others, [channels][kSteps].
  TIGHTKV_INLINE void carry(const Floats* errors, const float* feedback, Index channels,
                            Floats* targets) const {
    TIGHTKV_UNROLL
    for (Index i = 0; i < channels * kSteps; ++i) {
      targets[i] = mul_add(errors[i % kSteps], splat(feedback[i / kSteps * width_]), targets[i]);
    }
  }

  /// From the last channel to the first, each making up for the errors of those before it as far as
  /// typical queries can tell (GPTQ, Frantar et al. 2022, in the LDL form of Chee et al. 2023).
  /// Several steps are tried side by side, and each token takes the one that they notice least.
  Floats round_with_feedback(Floats least_step, const float* feedback, Words* codes) const {
    constexpr int kBatch = kLanes >= 16 ? 4 : 2;  // Channels whose sums run together.
    constexpr float kStepGrowth = 0.065F;
    Scratch scratch;
    auto* errors = scratch.take<Floats>(Index{width_} * kSteps);
    auto* tried = scratch.take<Ints>(Index{width_} * kSteps);
    Floats steps[kSteps];
    Floats densities[kSteps];
    Floats costs[kSteps]{};
    for (int t = 0; t < kSteps; ++t) {
      steps[t] = least_step * (1 + kStepGrowth * static_cast<float>(t));
      densities[t] = 1.0F / steps[t];
    }
    for (Index first = width_ - kBatch; first >= 0; first -= kBatch) {
      const float* rows = feedback + first * width_;
      Floats targets[kBatch * kSteps];
      TIGHTKV_UNROLL
      for (int i = 0; i < kBatch * kSteps; ++i) targets[i] = column_[first + i / kSteps];
      for (Index done = first + kBatch; done < width_; ++done) {
        carry(errors + done * kSteps, rows + done, kBatch, targets);
      }
      TIGHTKV_UNROLL
      for (int i = kBatch - 1; i >= 0; --i) {
        const Index channel = first + i;
        TIGHTKV_UNROLL
        for (int t = 0; t < kSteps; ++t) {
          const Ints code = code_of(targets[i * kSteps + t], densities[t]);
          const Floats rounded = level_of(code) * steps[t];
          const Floats miss = targets[i * kSteps + t] - rounded;
          tried[channel * kSteps + t] = code;
          errors[channel * kSteps + t] = column_[channel] - rounded;
          costs[t] = mul_add(miss * rows[Index{i} * width_ + channel], miss, costs[t]);
        }
        carry(errors + channel * kSteps, rows + channel, i, targets);
      }
    }
    Floats least = costs[0];
    for (const Floats& cost : costs) least = min(cost, least);
    Floats dot{};
    for (Index i = 0; i < width_; ++i) {
      Ints code = tried[i * kSteps];
      TIGHTKV_UNROLL
      for (int t = 1; t < kSteps; ++t) code = costs[t] == least ? tried[i * kSteps + t] : code;
      codes[i] = Words(code);
      dot = mul_add(level_of(code), column_[i], dot);
    }
    return unbiased_scale(dot);
  }

  const Floats* column_;
  int width_;
  float middle_;
  Floats peak_;
  Floats energy_{};
};
