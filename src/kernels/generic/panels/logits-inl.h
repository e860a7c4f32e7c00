// Panels of queries times the keys of one page at a time.

/// The logits of a vector of rows for a sealed page with one anchor, less their reference.
struct SealedLogits {
  const Ints* products;
  const TokenFactors& keys;
  Floats step, offset, anchor_dot, less_reference;

  TIGHTKV_INLINE Floats operator()(int slot) const {
    return mul_add(mul_add(to_floats(products[slot]), step, offset), splat(keys.scales[slot]),
                   mul_add(anchor_dot, splat(keys.gains[slot]), less_reference));
  }
};

class PanelLogits {
 public:
  PanelLogits(const LaneFormat& format, const QueryRows& queries, Prefetcher& prefetcher,
              Scratch& scratch)
      : queries_(channels_for_keys(format, queries, scratch)),
        width_(format.keys.width),
        vectors_(ceil_div(queries.count, kLanes)),
        prefetcher_(prefetcher),
        prepared_(format, queries_, KeyDot<true>::kBoundsPairs, scratch),
        facing_(scratch.take<Words>(vectors_ * width_)),
        rotated_(scratch.take<Words>(vectors_ * width_)),
        rounded_(scratch.take<Words>(vectors_ * width_ / kQuadCodes)),
        steps_(scratch.take<Floats>(vectors_)),
        offsets_(scratch.take<Floats>(vectors_)),
        keys_{scratch.take<std::uint32_t>(width_ * kPageTokens), 0, 0},
        anchors_(scratch.take<float>(kMaxAnchors * width_)),
        products_(scratch.take<Floats>(Index{kPanelVectors} * kPageTokens)),
        latent_(LatentReader<PanelLogits>::make(format, queries, prefetcher, scratch)) {}

  /// Call for each page, before the steps below.
  TIGHTKV_INLINE void open(const PageView& page) {
    if (latent_ != nullptr) latent_->open(page);
    if (prepared_.meet(page)) [[unlikely]]
      (page.keys.bits == 0 ? turn_floats(page) : turn_bytes(page.keys.bits));
    if (page.keys.bits != 0) {
      keys_ = {keys_.words, width_ / kQuadCodes, kPageTokens};
      lay_out_codes<Side::kKeys>(page.keys.words(), page.keys.bits, keys_, prefetcher_);
      factors_.open(page.keys);
      for (Index i = 0; i < page.anchors * width_; i += kLanes) {
        store(anchors_ + i, load_as<DType::kBFloat16>(page.keys.anchors + i));
      }
      return;
    }
    const int columns = round_up(slots_seen(page, queries_.count - 1), kBlockColumns);
    if (multiplies_pairs(queries_, page)) {
      keys_ = {keys_.words, width_ / 2, columns};
      lay_out_pairs(page.keys.matrix, width_, page.capacity, keys_, prefetcher_);
    } else {
      keys_ = {keys_.words, width_, columns};
      lay_out_floats(page.keys.matrix, page.dtype, width_, page.capacity, keys_, prefetcher_);
    }
  }

  /// The slot after the last that a row sees.
  [[nodiscard]] int slots_seen(const PageView& page, Index row) const {
    return page.slot_reaching(std::int64_t{queries_.newest[row]} + 1);
  }

  /// The first step, for a panel: up to kPanelVectors vectors of rows.
  TIGHTKV_INLINE void multiply(const PageView& page, Index first, int vectors) {
    first_ = first;
    if (latent_ != nullptr) multiply_latent(vectors);
    if (page.keys.bits != 0) {
      (page.keys.bits < 8
           ? panel_product<KeyDot<true>, KeepSums<Ints>>
           : panel_product<KeyDot<false>, KeepSums<Ints>>)(rounded_ + first * keys_.depth,
                                                           keys_.depth, vectors, keys_,
                                                           {reinterpret_cast<Ints*>(products_)},
                                                           prefetcher_);
      return;
    }
    (multiplies_pairs(queries_, page)
         ? panel_product<BFloat16Dot, KeepSums<Floats>>
         : panel_product<FloatDot, KeepSums<Floats>>)(facing_ + first * width_, width_, vectors,
                                                      keys_, {products_}, prefetcher_);
  }

  /// Whether a vector's logits are all in `sealed`.
  [[nodiscard]] TIGHTKV_INLINE bool is_plain(const PageView& page, const LaneRows& rows) const {
    return page.keys.bits != 0 && page.anchors == 1 && latent_ == nullptr &&
           is_regular(queries_, page, rows.first, rows.count);
  }

  /// The second step, for one of the panel's vectors, if the page is plain.
  [[nodiscard]] TIGHTKV_INLINE SealedLogits sealed(Index vector, Floats reference) const {
    return {reinterpret_cast<const Ints*>(products_of(vector)),
            factors_,
            steps_[vector],
            offsets_[vector],
            anchor_dot(vector, 0),
            -reference};
  }

  /// The second step for any page. `logits`, [64], are -infinity where a row sees no token.
  [[gnu::noinline]] void finish(const PageView& page, int vector, Floats* logits) const {
    const Floats* products = products_of(vector);
    if (page.keys.bits == 0) {
      const float unit = multiplies_pairs(queries_, page) ? queries_.bfloat16_unit : 1;
      for (int slot = 0; slot < keys_.columns; ++slot) logits[slot] = products[slot] * unit;
      std::fill(logits + keys_.columns, logits + kPageTokens, Floats{});
    } else {
      Floats dots[kMaxAnchors];
      for (int id = 1; id < page.anchors; ++id) dots[id] = anchor_dot(vector, id);
      SealedLogits logit_of = sealed(vector, Floats{});
      dots[0] = logit_of.anchor_dot;
      for (int slot = 0; slot < kPageTokens; ++slot) {
        // A slot that is not in use may hold any number.
        logit_of.anchor_dot = dots[page.anchor_of(slot) % kMaxAnchors];
        logits[slot] = logit_of(slot);
      }
    }
    if (latent_ != nullptr) {
      Floats more[kPageTokens];
      latent_->reader.finish(latent_->page, vector, more);
      for (int slot = 0; slot < kPageTokens; ++slot) logits[slot] += more[slot];
    }
    const LaneRows rows(vector, queries_.count);
    if (!is_regular(queries_, page, rows.first, rows.count)) cap_and_mask(page, rows, logits);
  }

 private:
  template <bool kFewBits>
  using KeyDot = PanelDot<Side::kKeys, kFewBits>;

  [[nodiscard]] const Floats* products_of(Index vector) const {
    return products_ + (vector - first_) * kPageTokens;
  }

  [[gnu::noinline]] void multiply_latent(int vectors) {
    latent_->reader.multiply(latent_->page, first_, vectors);
  }

  [[gnu::noinline]] void turn_floats(const PageView& page) {
    for (int vector = 0; vector < vectors_; ++vector) {
      Words* panel = facing_ + vector * width_;
      LaneRows(vector, queries_.count).to_panel(prepared_.facing(), width_, width_, panel);
      if (!multiplies_pairs(queries_, page)) continue;
      pack_pairs(reinterpret_cast<Floats*>(panel), width_, 1 / queries_.bfloat16_unit, panel);
    }
  }

  [[gnu::noinline]] void turn_bytes(int bits) {
    const ByteRows& rounded = prepared_.rounded();
    const Index quads = width_ / kQuadCodes;
    for (int vector = 0; vector < vectors_; ++vector) {
      const LaneRows rows(vector, queries_.count);
      rows.to_panel(prepared_.rotated(), width_, width_, rotated_ + vector * width_);
      Words* panel = rounded_ + vector * quads;
      rows.to_panel(rounded.bytes, kRowBytes<Side::kKeys> / kQuadCodes, quads, panel);
      for (Index i = 0; i < quads; i += 2) KeyDot<true>::pair_up(panel[i], panel[i + 1]);
      steps_[vector] = rows.gather([&](Index row) { return rounded.steps[row]; });
      offsets_[vector] = rows.gather([&](Index row) { return prepared_.sum_of_rounded(row); }) *
                         level_offset<KeyDot<true>>(bits) * steps_[vector];
    }
  }

  /// The anchors' part can dwarf the rest, so it uses the unrounded query.
  [[nodiscard]] TIGHTKV_INLINE Floats anchor_dot(Index vector, Index id) const {
    constexpr int kChains = 8;
    const Words* query = rotated_ + vector * width_;
    const float* anchor = anchors_ + id * width_;
    Floats dots[kChains]{};
    for (Index first = 0; first < width_; first += kChains) {
      TIGHTKV_UNROLL
      for (int i = 0; i < kChains; ++i) {
        dots[i] = mul_add(floats_of(query[first + i]), splat(anchor[first + i]), dots[i]);
      }
    }
    return ((dots[0] + dots[1]) + (dots[2] + dots[3])) +
           ((dots[4] + dots[5]) + (dots[6] + dots[7]));
  }

  void cap_and_mask(const PageView& page, const LaneRows& rows, Floats* logits) const {
    const float cap = queries_.softcap;
    const Floats begin =
        rows.gather([&](Index row) { return page.slot_reaching(queries_.oldest[row]); });
    const Floats end = rows.gather([&](Index row) { return slots_seen(page, row); });
    for (int slot = 0; slot < kPageTokens; ++slot) {
      Floats logit = logits[slot];
      if (cap != 0) logit = tanh(logit * (1 / cap)) * cap;
      if (queries_.offsets != nullptr) logit += queries_.offsets[slot];
      logit = static_cast<float>(slot) >= begin ? logit : splat(-kInfinity);
      logits[slot] = static_cast<float>(slot) < end ? logit : splat(-kInfinity);
    }
    for (std::uint64_t holes = page.holes(); holes != 0; holes &= holes - 1) {
      logits[__builtin_ctzll(holes)] = splat(-kInfinity);
    }
  }

  QueryRows queries_;
  Index width_;
  Index vectors_;
  Prefetcher& prefetcher_;
  PreparedQueries prepared_;
  Words* facing_;    // [vectors][width]: floats, or half as many pairs of bfloat16.
  Words* rotated_;   // [vectors][width]: floats.
  Words* rounded_;   // [vectors][width / 4]: bytes.
  Floats* steps_;    // [vectors]
  Floats* offsets_;  // [vectors]: what turns a product with codes into one with levels.
  Operand keys_;
  TokenFactors factors_{};
  float* anchors_;    // [anchors][width]
  Floats* products_;  // [kPanelVectors][64]: floats or integers, of the vectors from `first_` on.
  Index first_ = 0;
  LatentReader<PanelLogits>* latent_;
};
