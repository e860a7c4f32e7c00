// A panel times one side of a page. A panel holds many query rows on their side: each lane is a
// row, and each vector one word of depth. So all that a softmax does is done lane by lane.

constexpr int kPanelVectors = kPanelTile.vectors;
constexpr int kTileColumns = kPanelTile.rows;
constexpr int kDepthStep = 8;  // Words; it divides every depth.

/// One side of a page as 32-bit words: a float, two bfloat16 or four codes, along the depth.
struct Operand {
  std::uint32_t* words;  // [columns / kBlockColumns][depth][kBlockColumns]
  Index depth;
  int columns;

  [[nodiscard]] std::uint32_t* at(Index word, Index column) const {
    return words + (column / kBlockColumns * depth + word) * kBlockColumns + column % kBlockColumns;
  }
};

/// `rows` is [vectors][stride]. `sink.take(vector, column, sums, is_first)` gets the results of
/// kTileColumns columns, in several parts if the multiplier's span is short.
template <class Multiplier, int kVectors, class Sink>
TIGHTKV_INLINE void panel_tile(const Words* rows, Index stride, const Operand& side, int column,
                               const Sink& sink) {
  using Sum = typename Multiplier::Sum;
  constexpr bool kInParts = Multiplier::kSpan != Multiplier::kAnyDepth;
  const std::uint32_t* words = side.at(0, column);
  const Words* next[kVectors];
  TIGHTKV_UNROLL
  for (Index v = 0; v < kVectors; ++v) next[v] = rows + v * stride;
  Index done = 0;
  do {
    const bool is_first = done == 0;
    const Index end = std::min(done + Multiplier::kSpan, side.depth);
    Sum sums[kVectors][kTileColumns]{};
    do {
      TIGHTKV_UNROLL
      for (int word = 0; word < kDepthStep; word += Multiplier::kWords) {
        TIGHTKV_UNROLL
        for (int c = 0; c < kTileColumns; ++c) {
          TIGHTKV_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[v][c] =
                Multiplier::add(sums[v][c], words + word * kBlockColumns, c, next[v] + word);
            pin(sums[v][c]);
          }
        }
      }
      TIGHTKV_UNROLL
      for (const Words*& row : next) pin_pointer(row += kDepthStep);
      pin_pointer(words += kDepthStep * kBlockColumns);
      done += kDepthStep;
    } while (done < end);
    TIGHTKV_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      TIGHTKV_UNROLL
      for (int c = 0; c < kTileColumns; c += 2) Multiplier::finish(sums[v][c], sums[v][c + 1]);
      sink.take(v, column, sums[v], !kInParts || is_first);
    }
  } while (kInParts && done < side.depth);
}

/// For 1 to kPanelVectors `vectors`.
template <class Multiplier, class Sink, int kVectors = kPanelVectors>
[[gnu::noinline]] void panel_product(const Words* rows, Index stride, int vectors, Operand side,
                                     Sink sink, Prefetcher& prefetcher) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return panel_product<Multiplier, Sink, kVectors - 1>(rows, stride, vectors, side, sink,
                                                           prefetcher);
    }
  }
  for (int column = 0; column < side.columns; column += kTileColumns) {
    if (column % kBlockColumns == 0) prefetcher.tick();
    panel_tile<Multiplier, kVectors>(rows, stride, side, column, sink);
  }
}

/// Keeps the results, as [vectors][64].
template <class Sum>
struct KeepSums {
  Sum* kept;

  TIGHTKV_INLINE void take(Index vector, Index column, const Sum* sums, bool is_first) const {
    Sum* to = kept + vector * kPageTokens + column;
    if (is_first) return copy_vectors<kTileColumns>(sums, to);
    TIGHTKV_UNROLL
    for (int c = 0; c < kTileColumns; ++c) to[c] += sums[c];
  }
};

/// Adds the results to `out`, [vectors][width].
struct AddSums {
  Floats* out;
  Index width;

  TIGHTKV_INLINE void take(Index vector, Index column, const Floats* sums, bool /*first*/) const {
    Floats* to = out + vector * width + column;
    TIGHTKV_UNROLL
    for (int c = 0; c < kTileColumns; ++c) to[c] += sums[c];
  }
};

/// The same for integers in units of `steps`, from a panel of just the `chosen` vectors.
struct AddSteps {
  Floats* out;
  Index width;
  const int* chosen;
  const Floats* steps;

  TIGHTKV_INLINE void take(Index vector, Index column, const Ints* sums, bool /*first*/) const {
    Floats* to = out + chosen[vector] * width + column;
    const Floats step = steps[vector];
    TIGHTKV_UNROLL
    for (int c = 0; c < kTileColumns; ++c) to[c] = mul_add(to_floats(sums[c]), step, to[c]);
  }
};
