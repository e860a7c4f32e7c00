// Rows of signed bytes times a packed matrix of codes. Queries times keys and weights times values
// are this same product; see formats/codes.h.
//
// The instruction set's Dot<bits, signed coefficients>::add(sum, codes, coefficients) adds four
// byte products to each lane. It takes codes less its kBias. If it is kNarrow, its sums start at
// kStart and hold only two groups, and `widen` turns them into 32-bit ones.

/// Float rows, each rounded to `step` times integers in [-127, 127].
struct ByteRows {
  std::int8_t* bytes;  // [rows][depth]
  float* steps;        // [rows]
  float* sums;         // [rows], of the integers

  [[nodiscard]] ByteRows from(Index row, int depth) const {
    return {bytes + row * depth, steps + row, sums + row};
  }
};

/// Rounds rows of `vectors` vectors each. `peaks` has lanes that reach each row's largest
/// magnitude.
template <int kRows>
TIGHTKV_INLINE void round_to_bytes(const Floats* rows, Index vectors, Floats (&peaks)[kRows],
                                   const ByteRows& to) {
  reduce_each<Reduction::kMax>(peaks);
  Floats sums[kRows];
  TIGHTKV_UNROLL
  for (Index r = 0; r < kRows; ++r) {
    const float peak = std::max(first_lane(peaks[r]), kTiny);
    to.steps[r] = peak * (1.0F / 127);
    const Floats density = splat(127 / peak);
    Words sum{};  // Unsigned, since NaN rounds to anything.
    TIGHTKV_UNROLL
    for (Index v = 0; v < vectors; ++v) {
      const Ints rounded = round_to_ints(rows[r * vectors + v] * density);
      store_bytes(to.bytes + (r * vectors + v) * kLanes, rounded);
      sum += Words(rounded);
    }
    sums[r] = to_floats(Ints(sum));
  }
  reduce_each<Reduction::kSum>(sums);
  TIGHTKV_UNROLL
  for (int r = 0; r < kRows; ++r) to.sums[r] = first_lane(sums[r]);
}

/// out[rows][columns] = a[rows][depth] * levels[depth][columns]
struct CodeProduct {
  ByteRows a;
  const std::uint32_t* words;
  int depth;
  int columns;  // A multiple of kGroupCodes.
  float* out;
  Prefetcher* prefetcher;
};

/// A Dot may pick a quad's coefficients from those of its `group` by itself.
template <class Multiplier>
TIGHTKV_INLINE Ints add_quad(Ints sum, Words codes, const std::int8_t* group, int quad) {
  if constexpr (requires { Multiplier::add(sum, codes, group, quad); }) {
    return Multiplier::add(sum, codes, group, quad);
  } else {
    return Multiplier::add(sum, codes, splat_word(load<std::uint32_t>(group + quad * kQuadCodes)));
  }
}

/// Adds the products of one group of codes, and moves `a` and `group` on to the next.
template <class Multiplier, int kBits, int kRows, int kVectors>
TIGHTKV_INLINE void add_group(const std::int8_t* (&a)[kRows], const std::uint32_t*& group,
                              Index columns, Ints (&sums)[kRows][kVectors],
                              Prefetcher& prefetcher) {
  constexpr int kQuadsPerTick = kVectors * kLanes * kBits >= 256 ? 4 : kGroupQuads;
  TIGHTKV_UNROLL
  for (int quad = 0; quad < kGroupQuads; ++quad) {
    if (quad % kQuadsPerTick == 0) prefetcher.tick();
    Words codes[kVectors];
    TIGHTKV_UNROLL
    for (Index v = 0; v < kVectors; ++v) {
      codes[v] =
          unpack_quad(kBits, group + v * kLanes, columns, quad) ^ (Multiplier::kBias * kEveryByte);
    }
    TIGHTKV_UNROLL
    for (Index r = 0; r < kRows; ++r) {
      TIGHTKV_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = add_quad<Multiplier>(sums[r][v], codes[v], a[r], quad);
        pin(sums[r][v]);
      }
    }
  }
  TIGHTKV_UNROLL
  for (const std::int8_t*& next : a) pin_pointer(next += kGroupCodes);
  pin_pointer(group += kBits * columns);
}

/// Keys have signed coefficients and overwrite `out`; values have weights and add to it.
template <Side kSide, int kBits, int kRows, int kVectors>
TIGHTKV_INLINE void code_tile(const CodeProduct& p, Index row, Index column) {
  using Multiplier = Dot<kBits, kSide == Side::kKeys>;
  const Index depth = kSide == Side::kKeys ? p.depth : kPageTokens;
  const Index columns = kSide == Side::kKeys ? kPageTokens : p.columns;
  const std::int8_t* a[kRows];
  TIGHTKV_UNROLL
  for (Index r = 0; r < kRows; ++r) a[r] = p.a.bytes + (row + r) * depth;
  const std::uint32_t* group = p.words + column;
  Ints totals[kRows][kVectors]{};
  if constexpr (Multiplier::kNarrow) {
#pragma GCC unroll 1
    for (Index first = 0; first < depth; first += 2 * kGroupCodes) {
      Ints sums[kRows][kVectors];
      TIGHTKV_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        sums[i / kVectors][i % kVectors] = Ints(splat_word(Multiplier::kStart));
      }
      add_group<Multiplier, kBits>(a, group, columns, sums, *p.prefetcher);
      if (first + kGroupCodes < depth) {
        add_group<Multiplier, kBits>(a, group, columns, sums, *p.prefetcher);
      }
      TIGHTKV_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        totals[i / kVectors][i % kVectors] += Multiplier::widen(sums[i / kVectors][i % kVectors]);
      }
    }
  } else {
#pragma GCC unroll 1
    for (Index first = 0; first < depth; first += kGroupCodes) {
      add_group<Multiplier, kBits>(a, group, columns, totals, *p.prefetcher);
    }
  }
  const ByteRows factors = p.a;
  float* out = p.out + row * columns + column;
  TIGHTKV_UNROLL
  for (Index r = 0; r < kRows; ++r) {
    const Floats offset = splat(factors.sums[row + r]) * (Multiplier::kBias - middle_code(kBits));
    const Floats step = splat(factors.steps[row + r]);
    TIGHTKV_UNROLL
    for (Index v = 0; v < kVectors; ++v) {
      float* target = out + r * columns + v * kLanes;
      const Floats product = to_floats(totals[r][v]) + offset;
      store(target, kSide == Side::kKeys ? product * step : mul_add(product, step, load(target)));
    }
  }
}

template <Side kSide, int kBits, int kRows = kCodeTile.rows>
[[gnu::noinline]] void code_rows(const CodeProduct& p, int row, int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return code_rows<kSide, kBits, kRows - 1>(p, row, rows);
  }
  constexpr int kWide = kCodeTile.vectors * kLanes;
  int column = 0;
  for (; column + kWide <= p.columns; column += kWide) {
    code_tile<kSide, kBits, kRows, kCodeTile.vectors>(p, row, column);
  }
  if constexpr (kWide > kGroupCodes && kSide == Side::kValues) {
    if (column < p.columns) code_tile<kSide, kBits, kRows, kGroupCodes / kLanes>(p, row, column);
  }
}

/// Has an instance for each of kFormats that has codes.
template <Side kSide, std::size_t kFormat = 1>
TIGHTKV_INLINE void code_product(const CodeProduct& p, int rows, int bits) {
  constexpr int kBits = kFormats[kFormat].bits;
  if constexpr (kFormat + 1 < kFormats.size()) {
    if (bits != kBits) return code_product<kSide, kFormat + 1>(p, rows, bits);
  }
  for (int row = 0; row < rows;) {
    const int tile = next_tile_rows(rows - row, kCodeTile.rows);
    code_rows<kSide, kBits>(p, row, tile);
    row += tile;
  }
}
