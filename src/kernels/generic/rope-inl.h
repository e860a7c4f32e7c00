// Moving rows that RoPE has embedded. Attention does so for every run of pages with a turn of its
// own, where the standard library's sines would cost more than the pages. These loops vectorize.

/// The sine of pi * `x`, and the cosine, for `x` within [-1/2, 1/2]: Taylor series, good to 1e-7.
TIGHTKV_INLINE float sin_pi(float x) {
  const float y = x * x;
  return x *
         (3.14159265F +
          y * (-5.16771278F + y * (2.55016404F + y * (-0.599264529F +
                                                      y * (0.0821458866F + y * -0.00737043095F)))));
}

TIGHTKV_INLINE float cos_pi(float x) {
  const float y = x * x;
  return 1 + y * (-4.93480220F +
                  y * (4.05871213F +
                       y * (-1.33526277F +
                            y * (0.235330630F + y * (-0.0258068914F + y * 0.00192957431F)))));
}

template <Index kStride>
TIGHTKV_INLINE void turn_pairs(float* firsts, float* seconds, const float* cosines,
                               const float* sines, Index pairs) {
  for (Index i = 0; i < pairs; ++i) {
    const float x = firsts[i * kStride];
    const float y = seconds[i * kStride];
    firsts[i * kStride] = x * cosines[i] - y * sines[i];
    seconds[i * kStride] = x * sines[i] + y * cosines[i];
  }
}

void turn_and_stretch(const Rope& rope, std::int64_t by, float stretch, float* rows, int count,
                      int width) {
  constexpr double kRounder = 0x1.8p52;  // Adding it leaves a double no fraction.
  const double* frequencies = rope.inv_freq.data();
  const Index pairs = std::ssize(rope.inv_freq);
  const double circles_per_radian = static_cast<double>(by) / (2 * std::numbers::pi);
  alignas(64) float cosines[kMaxHeadDim / 2];
  alignas(64) float sines[kMaxHeadDim / 2];
  for (Index i = 0; i < pairs; ++i) {
    // Whole circles go while the angle is still a double. The series then give half of the rest.
    const double circles = frequencies[i] * circles_per_radian;
    const auto rest = static_cast<float>(circles - ((circles + kRounder) - kRounder));
    const float half_sine = sin_pi(rest);
    cosines[i] = (1 - 2 * half_sine * half_sine) * stretch;
    sines[i] = 2 * half_sine * cos_pi(rest) * stretch;
  }
  for (float* row = rows; row != rows + Index{count} * width; row += width) {
    if (rope.interleaved) {
      turn_pairs<2>(row, row + 1, cosines, sines, pairs);
    } else {
      turn_pairs<1>(row, row + pairs, cosines, sines, pairs);
    }
  }
}

void turn(const Rope& rope, std::int64_t by, float* rows, int count, int width) {
  turn_and_stretch(rope, by, 1, rows, count, width);
}

/// Each pair's angle for one position, in units of 2^-32 circles, so that whole circles wrap away.
inline void phases_of(const Rope& rope, std::uint32_t* phases) {
  constexpr double kRounder = 0x1.8p52;  // Adding it leaves a whole number in the low bits.
  for (Index i = 0; i < std::ssize(rope.inv_freq); ++i) {
    const double units = rope.inv_freq[i] * (0x1p31 / std::numbers::pi);
    phases[i] = static_cast<std::uint32_t>(__builtin_bit_cast(std::uint64_t, units + kRounder));
  }
}

/// From the lowest power. The two halves do not wait for each other.
TIGHTKV_INLINE Floats polynomial(const std::array<float, 5>& terms, Floats x) {
  const Floats high = mul_add(mul_add(splat(terms[4]), x, splat(terms[3])), x, splat(terms[2]));
  return mul_add(high, x * x, mul_add(splat(terms[1]), x, splat(terms[0])));
}

/// Moves each token of a column by its own number of positions.
inline void turn_column(const Rope& rope, const std::uint32_t* phases, Words by, Floats* column) {
  // Least-squares fits to sin(2 pi x) / x and (cos(2 pi x) - 1) / x^2, in x^2, good to 1e-5.
  constexpr std::array kSine{6.28305403F, -41.3311193F, 81.365437F, -74.4706022F, 32.7681517F};
  constexpr std::array kCosine{-19.7390434F, 64.9300687F, -85.284511F, 58.8419955F, -21.14594F};
  const Index pairs = std::ssize(rope.inv_freq);
  const Index stride = rope.interleaved ? 2 : 1;
  const Index partner = rope.interleaved ? 1 : pairs;
  for (Index i = 0; i < pairs; ++i, column += stride) {
    const Floats circles = to_floats(Ints(by * phases[i])) * 0x1p-32F;
    const Floats square = circles * circles;
    const Floats cosine = mul_add(square, polynomial(kCosine, square), splat(1));
    const Floats sine = circles * polynomial(kSine, square);
    const Floats x = column[0];
    const Floats y = column[partner];
    column[0] = mul_add(x, cosine, -y * sine);
    column[partner] = mul_add(x, sine, y * cosine);
  }
}
