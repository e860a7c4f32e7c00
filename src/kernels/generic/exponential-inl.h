// 2^x and tanh.

/// For x below 128; NaN stays NaN. The polynomials are minimax fits on [-1/2, 1/2], with relative
/// errors of 7.5e-8 and 7.5e-5.
template <bool kPrecise>
TIGHTKV_INLINE Floats exp2(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  Floats power;
  if constexpr (kPrecise) {
    power = mul_add(fraction, splat(0.0013276472F), splat(0.00967554174F));
    power = mul_add(fraction, power, splat(0.0555071328F));
    power = mul_add(fraction, power, splat(0.240221197F));
    power = mul_add(fraction, power, splat(0.693146967F));
    power = mul_add(fraction, power, splat(1.00000007F));
  } else {
    power = mul_add(fraction, splat(0.0551716688F), splat(0.242611148F));
    power = mul_add(fraction, power, splat(0.693260988F));
    power = mul_add(fraction, power, splat(0.999928072F));
  }
  return x < kLeastExponent ? Floats{} : floats_of(bits_of(power) + (bits_of(rounded) << 23));
}

/// For weights that are rounded afterwards. An instruction set may overload it.
template <class V>
TIGHTKV_INLINE V rough_exp2(V x) {
  return exp2<false>(x);
}

TIGHTKV_INLINE Floats tanh(Floats x) {
  constexpr float kTwoOverLog2 = 2.88539008F;
  const Floats decay = exp2<true>(abs(x) * -kTwoOverLog2);
  const Floats far = (1.0F - decay) / (1.0F + decay);
  // Near 0 that subtraction cancels, and Taylor's series takes over.
  const Floats square = x * x;
  Floats series = mul_add(square, splat(62.0F / 2835), splat(-17.0F / 315));
  series = mul_add(square, series, splat(2.0F / 15));
  series = mul_add(square, series, splat(-1.0F / 3));
  return square < 0.09F ? mul_add(x * square, series, x) : (x < 0.0F ? -far : far);
}
