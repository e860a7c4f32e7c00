// Float rows times a matrix of any float type: logits and weighted values over exact tokens.

/// out[rows][columns] = a[rows][depth] * b[depth][columns], or += if `accumulate`.
struct FloatProduct {
  const float* a;
  Index a_stride;
  const std::byte* b;
  Index b_stride;
  float* out;
  Index out_stride;
  int depth;
  int columns;  // A multiple of kCapacityStep.
  bool accumulate;
  Prefetcher* prefetcher;
};

/// How many of `rows` the next tile takes, so that no tile is left nearly empty.
TIGHTKV_INLINE int next_tile_rows(int rows, int most) {
  return rows <= most ? rows : std::min(most, (rows + 1) / 2);
}

template <DType kType, int kRows, int kVectors>
TIGHTKV_INLINE void float_tile(const FloatProduct& p, Index row, Index column) {
  constexpr Index kSize = size_of(kType);
  constexpr int kDepthPerTick = 16;
  const float* a = p.a + row * p.a_stride;
  const std::byte* b = p.b + column * kSize;
  Floats sums[kRows][kVectors]{};
  for (int first = 0; first < p.depth; first += kDepthPerTick) {
    p.prefetcher->tick();
    const int end = std::min(first + kDepthPerTick, p.depth);
    for (int d = first; d < end; ++d, b += p.b_stride * kSize) {
      Floats operands[kVectors];
      TIGHTKV_UNROLL
      for (Index v = 0; v < kVectors; ++v) operands[v] = load_as<kType>(b + v * kLanes * kSize);
      TIGHTKV_UNROLL
      for (Index r = 0; r < kRows; ++r) {
        const Floats factor = splat(a[r * p.a_stride + d]);
        TIGHTKV_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = mul_add(operands[v], factor, sums[r][v]);
      }
    }
  }
  const bool accumulate = p.accumulate;
  const Index stride = p.out_stride;
  float* out = p.out + row * stride + column;
  TIGHTKV_UNROLL
  for (Index r = 0; r < kRows; ++r) {
    TIGHTKV_UNROLL
    for (Index v = 0; v < kVectors; ++v) {
      float* target = out + r * stride + v * kLanes;
      store(target, accumulate ? sums[r][v] + load(target) : sums[r][v]);
    }
  }
}

template <DType kType, int kRows = kFloatTile.rows>
[[gnu::noinline]] void float_rows(const FloatProduct& p, int row, int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return float_rows<kType, kRows - 1>(p, row, rows);
  }
  constexpr int kWide = kFloatTile.vectors * kLanes;
  int column = 0;
  for (; column + kWide <= p.columns; column += kWide) {
    float_tile<kType, kRows, kFloatTile.vectors>(p, row, column);
  }
  if constexpr (kWide > kCapacityStep) {
    for (; column < p.columns; column += kCapacityStep) {
      float_tile<kType, kRows, kCapacityStep / kLanes>(p, row, column);
    }
  }
}

TIGHTKV_INLINE void float_product(const FloatProduct& p, int rows, DType b_type) {
  for (int row = 0; row < rows;) {
    const int tile = next_tile_rows(rows - row, kFloatTile.rows);
    if (b_type == DType::kFloat32) float_rows<DType::kFloat32>(p, row, tile);
    if (b_type == DType::kFloat16) float_rows<DType::kFloat16>(p, row, tile);
    if (b_type == DType::kBFloat16) float_rows<DType::kBFloat16>(p, row, tile);
    row += tile;
  }
}

void multiply(const float* a, const float* b, int rows, int depth, int columns, float* out) {
  Prefetcher idle;
  float_product({a, depth, reinterpret_cast<const std::byte*>(b), columns, out, columns, depth,
                 columns, true, &idle},
                rows, DType::kFloat32);
}
