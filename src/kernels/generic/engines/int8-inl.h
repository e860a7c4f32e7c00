// Groups of int8 codes that share a scale.

/// ExecuTorch's choice, step for step, so that the codes equal those of its eager cache.
inline Int8Group asymmetric_group(float low, float high) {
  const float range = high - low;
  const float scale = std::max(range < kInfinity ? range / 255 : high / 255 - low / 255,
                               std::numeric_limits<float>::epsilon());
  const float least = low / scale;
  const float most = high / scale;
  const float zero = (-128 + least) + (127 + most) > 0 ? -128 - least : 127 - most;
  return {scale, static_cast<std::int8_t>(std::nearbyint(std::clamp(zero, -128.0F, 127.0F)))};
}

Int8Group quantize_group(const float* from, int count, bool symmetric, std::int8_t* codes) {
  Floats above{};
  Floats below{};
  for (int i = 0; i < count; i += kLanes) {
    above = max(load(from + i), above);
    below = max(-load(from + i), below);
  }
  const float high = reduce<Reduction::kMax>(above);
  const float low = -reduce<Reduction::kMax>(below);
  if (symmetric) {
    const float scale = std::max(std::max(high, -low) / 127, 1e-10F);
    for (int i = 0; i < count; i += kLanes) {
      store_bytes(codes + i, round_to_ints(load(from + i) * (1 / scale)));
    }
    return {scale, 0};
  }
  // ExecuTorch rounds in float64, which the vector layer lacks; compilers vectorize this loop.
  constexpr double kRounder = 0x1.8p52;
  const Int8Group group = asymmetric_group(low, high);
  const double inverse = 1 / double{group.scale};
  for (int i = 0; i < count; ++i) {
    const auto code = static_cast<int>(from[i] * inverse + group.zero_point + kRounder - kRounder);
    codes[i] = static_cast<std::int8_t>(min(max(code, -128), 127));
  }
  return group;
}

void dequantize_group(const std::int8_t* codes, int count, Int8Group group, float limit,
                      float* to) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = to_floats(load_bytes(codes + i) - int{group.zero_point}) * group.scale;
    store(to + i, clamp(x, -limit, limit));
  }
}
