// Queries times the keys of one page at a time.

/// Rows that pass through a page together. Their logits and the page stay in the first-level cache.
constexpr int kBlockRows = 24;

/// Rows whose sums across the lanes are taken together.
constexpr int kStripRows = 4;

/// Calls `strip<rows>(first)` for strips that cover the rows from `first` up to `end`.
template <int kRows = kStripRows, class Strip>
TIGHTKV_INLINE void for_each_strip(int first, int end, const Strip& strip) {
  for (; first + kRows <= end; first += kRows) strip.template operator()<kRows>(first);
  if constexpr (kRows > 1) for_each_strip<kRows - 1>(first, end, strip);
}

/// Calls `visit(row, vector, element)` on [kRows][kPageVectors]. Rows take turns, so that their
/// sums do not wait for each other.
template <int kRows, class Visit>
TIGHTKV_INLINE void for_each_element(Floats* rows, const Visit& visit) {
  TIGHTKV_PRAGMA(GCC unroll 2)
  for (Index v = 0; v < kPageVectors; ++v) {
    TIGHTKV_UNROLL
    for (Index r = 0; r < kRows; ++r) visit(r, v, rows[r * kPageVectors + v]);
  }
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
      : queries_(channels_for_keys(format, queries, scratch)),
        width_(format.keys.width),
        prefetcher_(prefetcher),
        keys_(scratch),
        prepared_(format, queries_, format.keys.bits < 8 && Dot<4, true>::kNarrow, scratch),
        latent_(LatentReader<LogitReader>::make(format, queries, prefetcher, scratch)),
        latent_logits_(scratch.take<Floats>(format.latent ? kBlockRows * kPageVectors : 0)) {}

  /// Call for each page, before the two steps below.
  TIGHTKV_INLINE void open(const PageView& page) {
    prepared_.meet(page);
    if (page.keys.bits != 0) keys_.open(page, page.keys);
    if (latent_ != nullptr) latent_->open(page);
  }

  /// The first step towards the logits of a block of rows. `products`: [rows][64].
  TIGHTKV_INLINE void multiply(const PageView& page, int row, int rows, Floats* products) {
    auto* out = reinterpret_cast<float*>(products);
    if (page.keys.bits == 0) {
      const int seen = page.slot_reaching(std::int64_t{queries_.newest[row + rows - 1]} + 1);
      float_product(
          {prepared_.facing() + Index{row} * width_, width_, page.keys.matrix, page.capacity, out,
           kPageTokens, width_, round_up(seen, kCapacityStep), false, &prefetcher_},
          rows, page.dtype);
    } else {
      code_product<Side::kKeys>({prepared_.rounded().from<Side::kKeys>(row), page.keys.words(),
                                 width_, kPageTokens, out, &prefetcher_},
                                rows, page.keys.bits);
    }
    irregular_ = !is_regular(queries_, page, row, rows);
    if (latent_ != nullptr) find_latent_logits(row, rows);
  }

  /// Whether a logit of the block is just `plain_logit`.
  [[nodiscard]] TIGHTKV_INLINE bool is_plain(const PageView& page) const {
    return page.keys.bits != 0 && page.anchors == 1 && !irregular_ && latent_ == nullptr;
  }

  /// For vector number `v` of a row's products. `dot` is the row's, and `base` is added.
  [[nodiscard]] TIGHTKV_INLINE Floats plain_logit(Index v, Floats product, Floats dot,
                                                  Floats base) const {
    return mul_add(product, keys_.scales[v], mul_add(keys_.gains(0)[v], dot, base));
  }

  /// The second step, in place, for some of the block's rows. Logits are -infinity where a query
  /// sees no token. `tops` gets lanes that reach each row's largest.
  template <int kRows>
  TIGHTKV_INLINE void finish(const PageView& page, int row, Floats* logits, Floats (&tops)[kRows]) {
    for (Floats& top : tops) top = splat(-kInfinity);
    if (page.keys.bits != 0) {
      Floats dots[kRows];
      anchor_dots(0, row, dots);
      prefetcher_.tick();
      const Floats* scales = keys_.scales;
      const Floats* gains = keys_.gains(0);
      for_each_element<kRows>(logits, [&](Index r, Index v, Floats& x) TIGHTKV_INLINE_LAMBDA {
        x = mul_add(gains[v], dots[r], x * scales[v]);
        tops[r] = max(x, tops[r]);
      });
      if (is_plain(page)) return;
      for (int id = 1; id < page.anchors; ++id) {
        anchor_dots(id, row, dots);
        gains = keys_.gains(id);
        for_each_element<kRows>(logits, [&](Index r, Index v, Floats& x) TIGHTKV_INLINE_LAMBDA {
          x = mul_add(gains[v], dots[r], x);
        });
      }
      for (Floats& top : tops) top = splat(-kInfinity);
    }
    if (latent_ != nullptr) {
      const Floats* more = latent_logits_ + Index{row - block_row_} * kPageVectors;
      for (int i = 0; i < kRows * kPageVectors; ++i) logits[i] += more[i];
    }
    if (irregular_) cap_and_mask(page, row, kRows, logits);
    for_each_element<kRows>(logits, [&](Index r, Index /*v*/, Floats x)
                                        TIGHTKV_INLINE_LAMBDA { tops[r] = max(x, tops[r]); });
  }

  /// The anchors' part can dwarf the rest, so it uses the unrounded query.
  template <int kRows>
  TIGHTKV_INLINE void anchor_dots(int id, Index row, Floats (&dots)[kRows]) {
    prefetcher_.tick();
    const Index width = width_;
    const float* queries = prepared_.rotated() + row * width;
    const std::uint16_t* anchor = keys_.anchor(id);
    TIGHTKV_UNROLL
    for (int r = 0; r < kRows; ++r) dots[r] = Floats{};
    for (Index first = 0; first < width; first += kGroupCodes) {
      TIGHTKV_UNROLL
      for (Index i = 0; i < kGroupCodes; i += kLanes) {
        const Floats part = load_as<DType::kBFloat16>(anchor + first + i);
        TIGHTKV_UNROLL
        for (int r = 0; r < kRows; ++r)
          dots[r] = mul_add(load(queries + r * width + first + i), part, dots[r]);
      }
    }
    reduce_each<Reduction::kSum>(dots);
  }

 private:
  [[gnu::noinline]] void find_latent_logits(int row, int rows) {
    block_row_ = row;
    latent_->reader.multiply(latent_->page, row, rows, latent_logits_);
    for_each_strip(0, rows, [&]<int kRows>(int first) TIGHTKV_INLINE_LAMBDA {
      Floats tops[kRows];
      latent_->reader.finish(latent_->page, row + first, latent_logits_ + first * kPageVectors,
                             tops);
    });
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
    for (std::uint64_t holes = page.holes(); holes != 0; holes &= holes - 1) {
      float* hole = reinterpret_cast<float*>(logits) + __builtin_ctzll(holes);
      for (Index r = 0; r < rows; ++r) store(hole + r * kPageTokens, -kInfinity);
    }
  }

  QueryRows queries_;
  int width_;
  bool irregular_ = false;  // The current block needs a cap, offsets or a mask.
  Prefetcher& prefetcher_;
  SealedSide keys_;
  PreparedQueries prepared_;
  LatentReader<LogitReader>* latent_;
  Floats* latent_logits_;  // [kBlockRows][64], from `block_row_` on.
  int block_row_ = 0;
};
