// Turns a page back into floats. Attention does so only for keys that have each moved apart.

inline void decode_exact(const PageView& page, Side side, float* rows) {
  const int width = side_of(page, side).width;
  Scratch scratch;
  auto* column = scratch.take<Floats>(width);
  for (int slot = 0; slot < page.stop(); slot += kLanes) {
    load_exact_column(page, side, slot, column);
    column_to_rows(column, width, as_vectors(rows + Index{slot} * width), width / kLanes, 1);
  }
}

/// Writes the levels of all 64 slots as rows.
inline void unpack_rows(const SideView& view, Side side, float* rows) {
  const int vectors = view.width / kLanes;
  if (side == Side::kValues) {
    for (Index v = 0; v < vectors; ++v) {
      unpack_levels(view.words() + v * kLanes, view.width, kPageTokens, view.bits,
                    as_vectors(rows) + v, vectors);
    }
    return;
  }
  Scratch scratch;
  auto* column = scratch.take<Floats>(view.width);
  for (Index slot = 0; slot < kPageTokens; slot += kLanes) {
    unpack_levels(view.words() + slot, kPageTokens, view.width, view.bits, column, 1);
    column_to_rows(column, view.width, as_vectors(rows + slot * view.width), vectors, 1);
  }
}

/// Turns rows of levels into the page's tokens.
inline void finish_rows(const PageView& page, const SideView& view, float* rows) {
  for (Index slot = page.start; slot < page.stop(); ++slot) {
    float* row = rows + slot * view.width;
    const std::uint16_t* anchor =
        view.anchors + Index{page.anchor_of(static_cast<int>(slot))} * view.width;
    const Floats scale = floats_of(splat_word(view.scales[slot]) << 16);
    const float gain = static_cast<float>(view.gains[slot]) * kGainUnit;
    for (int i = 0; i < view.width; i += kLanes) {
      store(row + i, mul_add(load(row + i), scale, load_as<DType::kBFloat16>(anchor + i) * gain));
    }
    unrotate<Shape::kRow>(as_vectors(row), view.width, 1 / kHeadroom);
    if (view.balance != nullptr) apply_balance(view.balance, row, view.width);
    // Rounding can carry a value at the very end of float's range past it.
    constexpr float kLargest = std::numeric_limits<float>::max();
    for (int i = 0; i < view.width; i += kLanes)
      store(row + i, clamp(load(row + i), -kLargest, kLargest));
  }
}

/// Whether no token of the side can come near the end of float's range.
inline bool is_moderate(const PageView& page, const SideView& view) {
  constexpr std::uint16_t kLimit = (127 + 80) << 7;  // 2^80, in bfloat16.
  std::uint16_t largest = 0;
  for (int slot = 0; slot < kPageTokens; ++slot)
    largest = std::max<std::uint16_t>(largest, view.scales[slot] & 0x7fff);
  for (int i = 0; i < view.width; ++i)
    largest = std::max<std::uint16_t>(largest, view.anchors[i] & 0x7fff);
  return page.anchors == 1 && largest < kLimit;
}

/// `finish_rows`, bit for bit, for a moderate page of a usual width, whose rows stay in registers.
template <int kWidth>
void finish_short_rows(const PageView& page, const SideView view, float* rows) {
  constexpr Index kVectors = kWidth / kLanes;
  constexpr Index kRows = std::max<Index>(kLanes / kVectors, 1);
  Floats anchor[kVectors];
  Floats factors[kVectors];
  for (Index i = 0; i < kVectors; ++i) {
    anchor[i] = load_as<DType::kBFloat16>(view.anchors + i * kLanes);
    factors[i] = rotation_signs<Shape::kRow>(0, i) * (1 / kHeadroom);
  }
  if (view.balance != nullptr)
    apply_balance(view.balance, reinterpret_cast<float*>(factors), kWidth);
  alignas(64) float scales[kPageTokens];
  alignas(64) float gains[kPageTokens];
  for (Index slot = 0; slot < kPageTokens; slot += kLanes) {
    store(scales + slot, load_as<DType::kBFloat16>(view.scales + slot));
    store(gains + slot, to_floats(load_bytes(view.gains + slot)) * kGainUnit);
  }
  const float norm = 1 / std::sqrt(float{kWidth});
  for (Index slot = page.start / kRows * kRows, stop = page.stop(); slot < stop; slot += kRows) {
    Floats* held = as_vectors(rows + slot * kWidth);
    Floats v[kRows * kVectors];
    TIGHTKV_UNROLL
    for (Index i = 0; i < kRows * kVectors; ++i) {
      v[i] = mul_add(held[i], splat(scales[slot + i / kVectors]),
                     anchor[i % kVectors] * gains[slot + i / kVectors]) *
             norm;
    }
    butterflies_in_vectors<kRows * kVectors>(v);
    TIGHTKV_UNROLL
    for (Index row = 0; row < kRows; ++row) butterflies_in_registers<kVectors>(v + row * kVectors);
    TIGHTKV_UNROLL
    for (Index i = 0; i < kRows * kVectors; ++i) held[i] = v[i] * factors[i % kVectors];
  }
}

void decode(const PageView& page, Side side, float* rows) {
  const SideView& view = side_of(page, side);
  if (view.bits == 0) return decode_exact(page, side, rows);
  // The codes are read with a stride, so that each line would otherwise be waited for in turn.
  const Index bytes = Index{view.width} * kPageTokens * view.bits / 8;
  for (Index at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(view.matrix + at);
  unpack_rows(view, side, rows);
  if constexpr (kLanes >= 8) {
    if (view.width == 64 && is_moderate(page, view)) return finish_short_rows<64>(page, view, rows);
    if (view.width == 128 && is_moderate(page, view))
      return finish_short_rows<128>(page, view, rows);
  }
  finish_rows(page, view, rows);
}

/// The keys of the kLanes slots from `slot` on. `anchors` are the page's, as floats.
inline void decode_key_column(const PageView& page, const float* anchors, int slot,
                              Floats* column) {
  const SideView& keys = page.keys;
  const Index width = keys.width;
  unpack_levels(keys.words() + slot, kPageTokens, keys.width, keys.bits, column, 1);
  const Floats scales = load_as<DType::kBFloat16>(keys.scales + slot);
  const Floats gains = to_floats(load_bytes(keys.gains + slot)) * kGainUnit;
  const Ints ids = page.anchors == 1
                       ? Ints{}
                       : load_bytes(reinterpret_cast<std::int8_t*>(page.anchor_ids) + slot);
  const Floats firsts = ids == 0 ? gains : Floats{};
  for (Index i = 0; i < width; ++i) column[i] = mul_add(column[i], scales, firsts * anchors[i]);
  for (int id = 1; id < page.anchors; ++id) {
    const Floats own = ids == id ? gains : Floats{};
    for (Index i = 0; i < width; ++i)
      column[i] = mul_add(own, splat(anchors[id * width + i]), column[i]);
  }
  unrotate<Shape::kColumn>(column, keys.width, 1 / kHeadroom);
  for (Index i = 0; keys.balance != nullptr && i < width; ++i)
    column[i] *= balance_factor(keys.balance[i]);
}

void turn_keys_apart(const PageView& page, const Rope& rope, const std::int32_t* turns,
                     float* keys) {
  const Index width = page.keys.width;
  Scratch scratch;
  auto* column = scratch.take<Floats>(width);
  auto* phases = scratch.take<std::uint32_t>(rope.inv_freq.size());
  auto* anchors = scratch.take<float>(page.anchors * width);
  phases_of(rope, phases);
  for (Index i = 0; page.keys.bits != 0 && i < page.anchors * width; i += kLanes) {
    store(anchors + i, load_as<DType::kBFloat16>(page.keys.anchors + i));
  }
  for (int slot = 0; slot < kPageTokens; slot += kLanes) {
    if (slot + kLanes <= page.start || slot >= page.stop()) {
      std::fill_n(column, width, Floats{});
    } else {
      page.keys.bits == 0 ? load_exact_column(page, Side::kKeys, slot, column)
                          : decode_key_column(page, anchors, slot, column);
      turn_column(rope, phases, load<Words>(turns + slot), column);
    }
    for (Index i = 0; i < width; ++i) store(keys + i * kPageTokens + slot, column[i]);
  }
}
