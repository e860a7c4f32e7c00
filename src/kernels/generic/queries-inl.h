// Query rows in the forms in which they meet a page's keys.

TIGHTKV_INLINE bool any_sees(const QueryRows& queries, const Page& page, int row, int rows) {
  return page.first <= queries.newest[row + rows - 1] && page.last >= queries.oldest[row];
}

/// Whether those rows' logits need no cap, offsets or mask.
TIGHTKV_INLINE bool is_regular(const QueryRows& queries, const Page& page, int row, int rows) {
  return queries.softcap == 0 && queries.offsets == nullptr && page.count == kPageTokens &&
         page.gaps == 0 && page.last <= queries.newest[row] &&
         page.first >= queries.oldest[row + rows - 1];
}

class PreparedQueries {
 public:
  /// With `bounds_pairs`, each pair of rounded channels adds up to at most 128 in magnitude.
  PreparedQueries(const LaneFormat& format, const QueryRows& queries, bool bounds_pairs,
                  Scratch& scratch)
      : queries_(queries),
        width_(format.keys.width),
        bounds_pairs_(bounds_pairs),
        facing_(queries.data),
        turned_(scratch.take<float>(Index{queries.count} * width_)),
        rotated_(scratch.take<float>(Index{queries.count} * width_)),
        rounded_{scratch.take<std::int8_t>(queries.count * kRowBytes<Side::kKeys>),
                 scratch.take<float>(queries.count), scratch.take<std::uint32_t>(queries.count)},
        sums_(scratch.take<float>(queries.count)) {}

  /// Makes the form that this page needs. Returns whether that had to be made anew.
  TIGHTKV_INLINE bool meet(const PageView& page) {
    if (page.turn != turn_ || page.stretch != stretch_) [[unlikely]]
      turn_queries(page);
    if (page.keys.bits == 0) return !std::exchange(facing_used_, true);
    if (is_rounded_ && same_balance(balance_, page.keys.balance, width_)) [[likely]]
      return false;
    round_queries(page.keys);
    return true;
  }

  /// For keys that are floats: [count][width].
  [[nodiscard]] const float* facing() const { return facing_; }

  /// For sealed keys: balanced and rotated, and then also rounded.
  [[nodiscard]] const float* rotated() const { return rotated_; }
  [[nodiscard]] const ByteRows& rounded() const { return rounded_; }
  [[nodiscard]] float sum_of_rounded(Index row) const { return sums_[row]; }

 private:
  /// Moving keys later is the same as moving the queries earlier by as much.
  [[gnu::noinline]] void turn_queries(const Page& page) {
    turn_ = page.turn;
    stretch_ = page.stretch;
    is_rounded_ = facing_used_ = false;
    facing_ = turn_ == 0 && stretch_ == 1 ? queries_.data : turned_;
    if (facing_ != turned_) return;
    std::copy_n(queries_.data, Index{queries_.count} * width_, turned_);
    turn_and_stretch(*queries_.rope, -std::int64_t{turn_}, stretch_, turned_, queries_.count,
                     width_);
  }

  [[gnu::noinline]] void round_queries(const SideView& keys) {
    const std::int8_t* balance = keys.balance;
    is_rounded_ = true;
    balance_ = balance;
    std::copy_n(facing(), Index{queries_.count} * width_, rotated_);
    for (Index row = 0; row < queries_.count; ++row) {
      float* query = rotated_ + row * width_;
      if (balance != nullptr) apply_balance(balance, query, width_);
      rotate<Shape::kRow>(as_vectors(query), width_, 1 / kHeadroom);
      Floats peak = splat(std::max(largest_magnitude(query, width_), kTiny));
      if (bounds_pairs_) peak = max(largest_pairs(as_vectors(query)), peak);
      round_query(row, reduce<Reduction::kMax>(peak), keys.bits);
    }
  }

  void round_query(Index row, float peak, int bits) {
    rounded_.steps[row] = peak * (1.0F / 127);
    Words sum{};  // Unsigned, since NaN rounds to anything.
    for (Index i = 0; i < width_; i += kLanes) {
      const Ints rounded = round_to_ints(load(rotated_ + row * width_ + i) * (127 / peak));
      store_bytes(rounded_.from<Side::kKeys>(row).bytes + i, rounded);
      sum += Words(rounded);
    }
    sums_[row] = static_cast<float>(static_cast<std::int32_t>(reduce<Reduction::kSum>(sum)));
    rounded_.starts[row] =
        first_lane(round_to_ints(splat(sums_[row] * level_offset_of<true>(bits))));
  }

  template <class V>
  [[nodiscard]] V largest_pairs(const V* query) const {
    V largest{};
    if constexpr (kLanes > 1) {
      for (int v = 0; v < width_ / kLanes; ++v) {
        largest = max(abs(query[v] + shuffle<Exchange<1>>(query[v], query[v])), largest);
      }
    }
    return largest;
  }

  const QueryRows& queries_;
  int width_;
  bool bounds_pairs_;
  std::int32_t turn_ = 0;  // Of the last page met.
  float stretch_ = 1;
  const std::int8_t* balance_ = nullptr;  // That the queries were rounded for.
  bool is_rounded_ = false;
  bool facing_used_ = false;
  const float* facing_;
  float* turned_;   // [count][width]
  float* rotated_;  // [count][width]
  ByteRows rounded_;
  float* sums_;  // [count]
};
