// Rows of signed bytes times a packed matrix of codes. Queries times keys and weights times values
// are this same product; see formats/codes.h.
//
// The instruction set's Dot<bits, signed coefficients>::add(sum, codes, coefficients) adds four
// byte products to each lane. It takes codes less its kBias. If it is kNarrow, a lane has two
// sums of 16 bits, for the first two bytes and the last, which hold only two groups. `widen` adds
// them.

/// How far apart rows of bytes lie. It is fixed, so that one register reaches all of a tile's, and
/// no multiple of 1,024, so that they spread over the cache.
template <Side kSide>
constexpr Index kRowBytes = kSide == Side::kKeys ? kMaxHeadDim + kCacheLine : kPageTokens;

/// Float rows, each rounded to `step` times integers in [-127, 127].
struct ByteRows {
  std::int8_t* bytes;  // [rows][kRowBytes]
  float* steps;        // [rows]
  std::uint32_t*
      starts;  // [rows]: a sum that starts so ends as the product with levels, not codes.

  template <Side kSide>
  [[nodiscard]] ByteRows from(Index row) const {
    return {bytes + row * kRowBytes<kSide>, steps + row, starts + row};
  }
};

/// What a Dot's codes lack of their levels.
template <bool kSigned>
constexpr float level_offset_of(int bits) {
  return (bits < 8 ? Dot<4, kSigned>::kBias : Dot<8, kSigned>::kBias) - middle_code(bits);
}

/// Rounds rows of 64 weights, which are to meet codes of so many `bits`. `peaks` has lanes that
/// reach each row's largest. Levels are odd halves, and `starts` are whole, so each channel of a
/// row's product lacks the same amount. That is added to `lacking`.
template <int kRows>
TIGHTKV_INLINE void round_weights(const Floats* rows, Floats (&peaks)[kRows], int bits,
                                  const ByteRows to, float* lacking) {
  constexpr std::uint32_t kLowBytes = 0x00ff00ff;
  reduce_each<Reduction::kMax>(peaks);
  Words halves[kRows]{};  // The sums of each quad's first two weights, and of its last two.
  TIGHTKV_UNROLL
  for (Index r = 0; r < kRows; ++r) {
    const Floats peak = max(peaks[r], splat(kTiny));
    to.steps[r] = first_lane(peak) * (1.0F / 127);
    const Floats density = splat(127 / first_lane(peak));
    TIGHTKV_UNROLL
    for (Index v = 0; v < kPageVectors; v += kQuadCodes) {
      const Floats* four = rows + r * kPageVectors + v;
      const Words bytes =
          pack_bytes(round_to_ints(four[0] * density), round_to_ints(four[1] * density),
                     round_to_ints(four[2] * density), round_to_ints(four[3] * density));
      store(to.bytes + r * kPageTokens + v * kLanes, bytes);
      halves[r] += (bytes & kLowBytes) + (bytes >> 8 & kLowBytes);
    }
  }
  reduce_each<Reduction::kSum>(halves);
  const auto twice_offset = static_cast<std::int32_t>(2 * level_offset_of<false>(bits));
  const bool narrow = bits < 8 && Dot<4, false>::kNarrow;
  TIGHTKV_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const auto low = static_cast<std::int32_t>(first_lane(halves[r]) & 0xffff) * twice_offset;
    const auto high = static_cast<std::int32_t>(first_lane(halves[r]) >> 16) * twice_offset;
    to.starts[r] = narrow ? (low >> 1 & 0xffff) | static_cast<std::uint32_t>((high + 1) >> 1) << 16
                          : (low + high) >> 1;
    const int halves_left = narrow ? (low & 1) - (high & 1) : (low + high) & 1;
    lacking[r] += 0.5F * static_cast<float>(halves_left) * to.steps[r];
  }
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

/// A tick is worth its instructions once so many bytes of codes have been read.
template <int kBits, int kVectors>
constexpr int kQuadsPerTick = kVectors* kLanes* kBits >= 256 ? 4 : kGroupQuads;
template <int kBits, int kVectors>
constexpr int kGroupsPerTick = Dot<kBits, true>::kNarrow&& kVectors* kLanes* kBits <= 64 ? 2 : 1;

/// Adds the products of one group of codes, and moves `a` and `group` on to the next.
template <class Multiplier, int kBits, Index kStride, int kRows, int kVectors>
TIGHTKV_INLINE void add_group(const std::int8_t*& a, const std::uint32_t*& group, Index columns,
                              Ints (&sums)[kRows][kVectors], Prefetcher& prefetcher) {
  TIGHTKV_UNROLL
  for (int quad = 0; quad < kGroupQuads; ++quad) {
    if (kGroupsPerTick<kBits, kVectors> == 1 && quad % kQuadsPerTick<kBits, kVectors> == 0)
      prefetcher.tick();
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
        sums[r][v] = add_quad<Multiplier>(sums[r][v], codes[v], a + r * kStride, quad);
        pin(sums[r][v]);
      }
    }
  }
  pin_pointer(a += kGroupCodes);
  pin_pointer(group += kBits * columns);
}

/// Keys have signed coefficients and overwrite `out`; values have weights and add to it.
template <Side kSide, int kBits, int kRows, int kVectors>
TIGHTKV_INLINE void code_tile(const CodeProduct& p, Index column) {
  using Multiplier = Dot<kBits, kSide == Side::kKeys>;
  const Index depth = kSide == Side::kKeys ? p.depth : kPageTokens;
  const Index columns = kSide == Side::kKeys ? kPageTokens : p.columns;
  const std::int8_t* a = p.a.bytes;
  pin_pointer(a);
  const std::uint32_t* group = p.words + column;
  const auto fill = [](Ints(&sums)[kRows][kVectors],
                       const std::uint32_t* starts) TIGHTKV_INLINE_LAMBDA {
    TIGHTKV_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = Ints(splat_word(starts[i / kVectors]));
  };
  // Weights have no sign, so their narrow sums fit only as levels.
  constexpr bool kStartsNarrow = Multiplier::kNarrow && kSide == Side::kValues;
  Ints totals[kRows][kVectors]{};
  if constexpr (!kStartsNarrow) fill(totals, p.a.starts);
  if constexpr (Multiplier::kNarrow) {
#pragma GCC unroll 1
    for (Index first = 0; first < depth; first += 2 * kGroupCodes) {
      if constexpr (kGroupsPerTick<kBits, kVectors> == 2) p.prefetcher->tick();
      Ints sums[kRows][kVectors]{};
      if constexpr (kStartsNarrow) fill(sums, p.a.starts);
      add_group<Multiplier, kBits, kRowBytes<kSide>>(a, group, columns, sums, *p.prefetcher);
      if (first + kGroupCodes < depth) {
        add_group<Multiplier, kBits, kRowBytes<kSide>>(a, group, columns, sums, *p.prefetcher);
      }
      TIGHTKV_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        totals[i / kVectors][i % kVectors] += Multiplier::widen(sums[i / kVectors][i % kVectors]);
      }
    }
  } else {
#pragma GCC unroll 1
    for (Index first = 0; first < depth; first += kGroupCodes) {
      add_group<Multiplier, kBits, kRowBytes<kSide>>(a, group, columns, totals, *p.prefetcher);
    }
  }
  float* out = p.out + column;
  TIGHTKV_UNROLL
  for (Index r = 0; r < kRows; ++r) {
    const Floats step = splat(p.a.steps[r]);
    TIGHTKV_UNROLL
    for (Index v = 0; v < kVectors; ++v) {
      float* target = out + r * columns + v * kLanes;
      const Floats product = to_floats(totals[r][v]);
      store(target, kSide == Side::kKeys ? product * step : mul_add(product, step, load(target)));
    }
  }
}

template <Side kSide, int kBits, int kRows = kCodeTile.rows>
[[gnu::noinline]] void code_rows(const CodeProduct& all, int row, int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return code_rows<kSide, kBits, kRows - 1>(all, row, rows);
  }
  // A copy that no store can change, whose rows are at fixed offsets.
  const CodeProduct p{
      all.a.from<kSide>(row), all.words, all.depth, all.columns, all.out + Index{row} * all.columns,
      all.prefetcher};
  constexpr int kWide = kCodeTile.vectors * kLanes;
  int column = 0;
  for (; column + kWide <= p.columns; column += kWide) {
    code_tile<kSide, kBits, kRows, kCodeTile.vectors>(p, column);
  }
  if constexpr (kWide > kGroupCodes && kSide == Side::kValues) {
    if (column < p.columns) code_tile<kSide, kBits, kRows, kGroupCodes / kLanes>(p, column);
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
