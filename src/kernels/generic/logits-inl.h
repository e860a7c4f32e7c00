// Queries times the keys of one page at a time.

/// Rows that pass through a page together. Their logits and the page stay in the first-level cache.
constexpr int kBlockRows = 24;

/// Rows whose logits for a page fit the registers together.
constexpr int kStripRows = std::max(1, kLanes / 4);

/// Calls `worker.strip<rows>(first, arguments...)` for strips that cover `rows` rows.
template <int kRows = kStripRows, class Worker, class... Arguments>
TIGHTKV_INLINE void for_each_strip(Worker& worker, int first, int rows,
                                   const Arguments&... arguments) {
  for (; first + kRows <= rows; first += kRows) worker.template strip<kRows>(first, arguments...);
  if constexpr (kRows > 1) for_each_strip<kRows - 1>(worker, first, rows, arguments...);
}

template <int kCount>
TIGHTKV_INLINE void copy_vectors(const Floats* from, Floats* to) {
  TIGHTKV_UNROLL
  for (int i = 0; i < kCount; ++i) to[i] = from[i];
}

/// Lanes that reach the largest of a row's 64 logits.
TIGHTKV_INLINE Floats page_max(const Floats* logits) {
  Floats top = logits[0];
  TIGHTKV_UNROLL
  for (int v = 1; v < kPageVectors; ++v) top = max(logits[v], top);
  return top;
}

/// One side of a sealed page, with its per-token factors as floats.
class SealedSide {
 public:
  explicit SealedSide(Scratch& scratch)
      : gains_(scratch.take<Floats>(Index{kMaxAnchors} * kPageVectors)) {}

  TIGHTKV_INLINE void open(const PageView& page, const SideView& side) {
    anchors_ = side.anchors;
    width_ = side.width;
    for (Index v = 0; v < kPageVectors; ++v) {
      scales[v] = load_as<DType::kBFloat16>(side.scales + v * kLanes);
      gains_[v] = to_floats(load_bytes(side.gains + v * kLanes)) * kGainUnit;
    }
    if (page.anchors == 1) return;
    for (Index v = 0; v < kPageVectors; ++v) {
      const Ints ids = load_bytes(reinterpret_cast<std::int8_t*>(page.anchor_ids) + v * kLanes);
      const Floats all = gains_[v];
      for (int id = 0; id < page.anchors; ++id) {
        gains_[Index{id} * kPageVectors + v] = ids == id ? all : Floats{};
      }
    }
  }

  /// [64]: each token's multiple of this anchor, 0 if it has another.
  [[nodiscard]] const Floats* gains(Index id) const { return gains_ + id * kPageVectors; }
  [[nodiscard]] const std::uint16_t* anchor(Index id) const { return anchors_ + id * width_; }

  Floats scales[kPageVectors]{};

 private:
  Floats* gains_;
  const std::uint16_t* anchors_ = nullptr;
  int width_ = 0;
};

class LogitReader {
 public:
  LogitReader(const LaneFormat& format, const QueryRows& queries, Prefetcher& prefetcher,
              Scratch& scratch)
      : queries_(queries),
        width_(format.keys.width),
        prefetcher_(prefetcher),
        keys_(scratch),
        turned_(scratch.take<float>(Index{queries.count} * width_)),
        rotated_(scratch.take<float>(Index{queries.count} * width_)),
        rounded_{scratch.take<std::int8_t>(Index{queries.count} * width_),
                 scratch.take<float>(queries.count), scratch.take<float>(queries.count)} {}

  /// Call for each page, before the two steps below.
  TIGHTKV_INLINE void open(const PageView& page) {
    if (page.turn != turn_) [[unlikely]]
      turn_queries(page.turn);
    if (page.keys.bits == 0) return;
    if (!queries_rounded_ || !same_balance(balance_, page.keys.balance, width_)) [[unlikely]]
      round_queries(page.keys.balance);
    keys_.open(page, page.keys);
  }

  [[nodiscard]] bool any_sees(const Page& page, int row, int rows) const {
    return page.first <= queries_.newest[row + rows - 1] && page.last >= queries_.oldest[row];
  }

  /// The first step towards the logits of a block of rows. `products`: [rows][64].
  TIGHTKV_INLINE void multiply(const PageView& page, int row, int rows, Floats* products) {
    auto* out = reinterpret_cast<float*>(products);
    if (page.keys.bits == 0) {
      const int seen = page.slot_reaching(std::int64_t{queries_.newest[row + rows - 1]} + 1);
      float_product({facing() + Index{row} * width_, width_, page.keys.matrix, page.capacity, out,
                     kPageTokens, width_, round_up(seen, kCapacityStep), false, &prefetcher_},
                    rows, page.dtype);
    } else {
      code_product<Side::kKeys>(
          {rounded_.from(row, width_), page.keys.words(), width_, kPageTokens, out, &prefetcher_},
          rows, page.keys.bits);
    }
    irregular_ = queries_.softcap != 0 || queries_.offsets != nullptr || page.count < kPageTokens ||
                 page.last > queries_.newest[row] || page.first < queries_.oldest[row + rows - 1];
  }

  /// The second step, for some of the block's rows. Overwrites their `products`. Logits are
  /// -infinity where a query sees no token.
  template <int kRows>
  TIGHTKV_INLINE void finish(const PageView& page, int row, Floats* products,
                             Floats (&logits)[kRows * kPageVectors]) {
    copy_vectors<kRows * kPageVectors>(products, logits);
    if (page.keys.bits != 0) add_anchors<kRows>(page.anchors, row, logits);
    if (!irregular_) return;
    copy_vectors<kRows * kPageVectors>(logits, products);
    cap_and_mask(page, row, kRows, products);
    copy_vectors<kRows * kPageVectors>(products, logits);
  }

 private:
  /// The queries, as the current page's keys must meet them.
  [[nodiscard]] const float* facing() const { return turn_ == 0 ? queries_.data : turned_; }

  /// Moving keys later is the same as moving the queries earlier by as much.
  [[gnu::noinline]] void turn_queries(std::int32_t page_turn) {
    turn_ = page_turn;
    queries_rounded_ = false;
    if (turn_ == 0) return;
    std::copy_n(queries_.data, Index{queries_.count} * width_, turned_);
    turn(*queries_.rope, -std::int64_t{turn_}, turned_, queries_.count, width_);
  }

  [[gnu::noinline]] void round_queries(const std::int8_t* balance) {
    queries_rounded_ = true;
    balance_ = balance;
    std::copy_n(facing(), Index{queries_.count} * width_, rotated_);
    for (Index row = 0; row < queries_.count; ++row) {
      float* query = rotated_ + row * width_;
      if (balance != nullptr) apply_balance(balance, query, width_);
      rotate<Shape::kRow>(as_vectors(query), width_, 1 / kHeadroom);
      Floats peak[]{splat(largest_magnitude(query, width_))};
      round_to_bytes(as_vectors(query), width_ / kLanes, peak, rounded_.from(row, width_));
    }
  }

  /// Applies the scales, and adds the anchors' part. That can dwarf the rest, so it uses the
  /// unrounded query.
  template <int kRows>
  TIGHTKV_INLINE void add_anchors(int anchors, Index row, Floats* logits) {
    TIGHTKV_UNROLL
    for (int i = 0; i < kRows * kPageVectors; ++i) logits[i] *= keys_.scales[i % kPageVectors];
    const Index width = width_;
    const float* queries = rotated_ + row * width;
    for (int id = 0; id < anchors; ++id) {
      prefetcher_.tick();
      const std::uint16_t* anchor = keys_.anchor(id);
      Floats dots[kRows]{};
      for (Index first = 0; first < width; first += kGroupCodes) {
        TIGHTKV_UNROLL
        for (Index i = first; i < first + kGroupCodes; i += kLanes) {
          const Floats part = load_as<DType::kBFloat16>(anchor + i);
          TIGHTKV_UNROLL
          for (int r = 0; r < kRows; ++r)
            dots[r] = mul_add(load(queries + r * width + i), part, dots[r]);
        }
      }
      reduce_each<Reduction::kSum>(dots);
      const Floats* gains = keys_.gains(id);
      TIGHTKV_UNROLL
      for (int i = 0; i < kRows * kPageVectors; ++i) {
        logits[i] = mul_add(gains[i % kPageVectors], dots[i / kPageVectors], logits[i]);
      }
    }
  }

  [[gnu::noinline]] void cap_and_mask(const PageView& page, int row, int rows,
                                      Floats* logits) const {
    if (const float cap = queries_.softcap; cap != 0) {
      for (int i = 0; i < rows * kPageVectors; ++i) logits[i] = tanh(logits[i] * (1 / cap)) * cap;
    }
    for (int r = 0; r < rows; ++r) {
      const auto begin = static_cast<float>(page.slot_reaching(queries_.oldest[row + r]));
      const auto end =
          static_cast<float>(page.slot_reaching(std::int64_t{queries_.newest[row + r]} + 1));
      for (int v = 0; v < kPageVectors; ++v) {
        Floats& logit = logits[r * kPageVectors + v];
        if (queries_.offsets != nullptr) logit += load(queries_.offsets + Index{v} * kLanes);
        logit = slots_of(v) >= begin ? logit : splat(-kInfinity);
        logit = slots_of(v) < end ? logit : splat(-kInfinity);
      }
    }
  }

  const QueryRows& queries_;
  int width_;
  std::int32_t turn_ = 0;                 // Of the current page.
  const std::int8_t* balance_ = nullptr;  // That the queries were rounded for.
  bool queries_rounded_ = false;
  bool irregular_ = false;  // The current block needs a cap, offsets or a mask.
  Prefetcher& prefetcher_;
  SealedSide keys_;
  float* turned_;   // [count][width]
  float* rotated_;  // [count][width]
  ByteRows rounded_;
};
