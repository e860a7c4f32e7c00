// Measuring and applying the balance of formats/balance.h.

/// Multiplies each channel of a row by its factor.
TIGHTKV_INLINE void apply_balance(const std::int8_t* balance, float* row, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const Words bits = (Words(load_bytes(balance + i)) << kBalanceShift) + kBalanceBias;
    store(row + i, load(row + i) * floats_of(bits));
  }
}

/// About the geometric mean of those of a page's `sizes` that are not 0. It is 0 if most are, since
/// a few tokens do not tell a channel's scale from an outlier.
inline float typical_size(const Floats* sizes) {
  float lanes[kPageTokens];
  std::memcpy(lanes, sizes, sizeof lanes);
  std::uint64_t bits = 0;
  std::uint64_t count = 0;
  for (const float size : lanes) {
    bits += __builtin_bit_cast(std::uint32_t, size);
    count += size != 0 ? 1 : 0;
  }
  if (count < kPageTokens / 2) return 0;
  return __builtin_bit_cast(float, static_cast<std::uint32_t>(bits / count));
}

/// From the differences between keys 16 slots apart, so that no mean is needed.
void key_spreads(const PageView& open, float* spreads) {
  constexpr float kLargestSway = 3;        // A difference counts as at most so many typical ones.
  constexpr float kAnchorError = 0x1p-8F;  // What bfloat16 leaves of a channel's constant part.
  const Index width = open.keys.width;
  prefetch_exact(open, Side::kKeys);
  Scratch scratch;
  auto* columns = scratch.take<Floats>(kPageVectors * width);
  for (int v = 0; v < kPageVectors; ++v) {
    load_exact_column(open, Side::kKeys, v * kLanes, columns + v * width);
  }
  // All is an eighth of its size, so that nothing overflows.
  Floats sizes[kPageVectors]{};
  for (Index i = 0; i < width; ++i) {
    Floats keys[kPageVectors];
    for (int v = 0; v < kPageVectors; ++v) keys[v] = columns[v * width + i] * 0.125F;
    for (int v = 0; v < kPageVectors; ++v) {
      const Floats other = keys[(v + kPageVectors / 4) % kPageVectors];
      const Floats floor = min(abs(keys[v]), abs(other)) * kAnchorError;
      columns[v * width + i] = max(abs(keys[v] - other), floor);
      sizes[v] = max(columns[v * width + i], sizes[v]);
    }
  }
  const float unit = kLargestSway * typical_size(sizes);
  for (Floats& size : sizes) size = 1.0F / max(size, splat(std::max(unit, kTiny)));
  for (Index first = 0; first < width; first += 4) {
    Floats sums[4]{};
    for (int v = 0; v < kPageVectors; ++v) {
      for (int i = 0; i < 4; ++i) {
        const Floats difference = columns[v * width + first + i] * sizes[v];
        sums[i] = mul_add(difference, difference, sums[i]);
      }
    }
    reduce_each<Reduction::kSum>(sums);
    for (int i = 0; i < 4; ++i) spreads[first + i] = first_lane(sums[i]);
  }
  for (Index i = 0; i < width; i += kLanes) {
    const Floats spread = sqrt(load(spreads + i) * (32.0F / kPageTokens)) * unit;
    store(spreads + i, min(spread, splat(std::numeric_limits<float>::max())));
  }
}
