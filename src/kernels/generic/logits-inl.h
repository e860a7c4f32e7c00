// Queries times the keys of one page at a time.

/// Rows that pass through a page together. Their logits and the page stay in the first-level cache.
constexpr int kBlockRows = 24;

class LogitReader {
 public:
  LogitReader(const LaneFormat& format, const QueryRows& queries, Prefetcher& prefetcher,
              Scratch& scratch)
      : queries_(queries),
        width_(format.keys.width),
        prefetcher_(prefetcher),
        keys_(width_, scratch),
        rotated_(scratch.take<float>(Index{queries.count} * width_)),
        rounded_{scratch.take<std::int8_t>(Index{queries.count} * width_),
                 scratch.take<float>(queries.count), scratch.take<float>(queries.count)} {}

  /// Call for each page, before `read`.
  TIGHTKV_INLINE void open(const PageView& page) {
    if (page.keys.bits == 0) return;
    if (!std::exchange(queries_rounded_, true)) round_queries();
    keys_.open(page, page.keys);
  }

  [[nodiscard]] bool any_sees(const Page& page, int row, int rows) const {
    return page.first <= queries_.newest[row + rows - 1] && page.last >= oldest(row);
  }

  /// Writes `logits`, [rows][64], with -infinity where a query sees no token.
  TIGHTKV_INLINE void read(const PageView& page, int row, int rows, float* logits) {
    if (page.keys.bits == 0) {
      const int seen = page.count_before(std::int64_t{queries_.newest[row + rows - 1]} + 1);
      float_product(
          {queries_.data + Index{row} * width_, width_, page.keys.matrix, page.capacity, logits,
           kPageTokens, width_, round_up(seen, kCapacityStep), false, &prefetcher_},
          rows, page.dtype);
    } else {
      code_product<Side::kKeys>({rounded_.from(row, width_), page.keys.words(), width_, kPageTokens,
                                 logits, &prefetcher_},
                                rows, page.keys.bits);
      add_anchors(page.anchors, row, rows, as_vectors(logits));
    }
    if (queries_.softcap != 0) cap(rows, as_vectors(logits));
    if (page.count < kPageTokens || page.last > queries_.newest[row] ||
        page.first < oldest(row + rows - 1)) {
      mask(page, row, rows, as_vectors(logits));
    }
  }

 private:
  [[nodiscard]] std::int64_t oldest(int row) const {
    return queries_.window == 0 ? 0 : queries_.newest[row] - queries_.window + 1;
  }

  void round_queries() {
    std::copy_n(queries_.data, Index{queries_.count} * width_, rotated_);
    for (Index row = 0; row < queries_.count; ++row) {
      float* query = rotated_ + row * width_;
      rotate<Shape::kRow>(as_vectors(query), width_, 1 / kHeadroom);
      rounded_.sums[row] = reduce<Reduction::kSum>(
          round_to_bytes(query, width_, largest_magnitude(query, width_),
                         rounded_.bytes + row * width_, rounded_.steps[row]));
    }
  }

  /// Applies the scales, and adds the anchors' part. That can dwarf the rest, so it uses the
  /// unrounded query.
  TIGHTKV_INLINE void add_anchors(int anchors, Index row, int rows, Floats* logits) {
    const int width = width_;
    for (int id = 0; id < anchors; ++id) {
      const float* anchor = keys_.anchor(id);
      for (int r = 0; r < rows; ++r) {
        const float* query = rotated_ + (row + r) * width;
        Floats even{};
        Floats odd{};
        for (int i = 0; i < width; i += 2 * kLanes) {
          even = mul_add(load(query + i), load(anchor + i), even);
          odd = mul_add(load(query + i + kLanes), load(anchor + i + kLanes), odd);
        }
        partial_[r] = even + odd;
      }
      prefetcher_.tick();
      reduce_each<Reduction::kSum>(partial_, rows, dots_);
      const Floats* gains = keys_.gains(id);
      const Floats* scales = keys_.scales;
      for (Index r = 0; r < rows; ++r) {
        const Floats dot = splat(dots_[r]);
        TIGHTKV_UNROLL
        for (int v = 0; v < kPageVectors; ++v) {
          Floats& logit = logits[r * kPageVectors + v];
          logit = mul_add(gains[v], dot, id == 0 ? logit * scales[v] : logit);
        }
      }
    }
  }

  void cap(int rows, Floats* logits) const {
    const float cap = queries_.softcap;
    for (int i = 0; i < rows * kPageVectors; ++i) logits[i] = tanh(logits[i] / cap) * cap;
  }

  void mask(const PageView& page, int row, int rows, Floats* logits) const {
    for (int r = 0; r < rows; ++r) {
      const auto begin = static_cast<float>(page.count_before(oldest(row + r)));
      const auto end =
          static_cast<float>(page.count_before(std::int64_t{queries_.newest[row + r]} + 1));
      for (int v = 0; v < kPageVectors; ++v) {
        Floats& logit = logits[r * kPageVectors + v];
        logit = slots_of(v) >= begin ? logit : splat(-kInfinity);
        logit = slots_of(v) < end ? logit : splat(-kInfinity);
      }
    }
  }

  Floats partial_[kBlockRows]{};
  float dots_[kBlockRows]{};
  const QueryRows& queries_;
  int width_;
  bool queries_rounded_ = false;
  Prefetcher& prefetcher_;
  SealedSide keys_;
  float* rotated_;  // [count][width]
  ByteRows rounded_;
};
