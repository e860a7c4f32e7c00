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

void decode(const PageView& page, Side side, float* rows) {
  const SideView& view = side_of(page, side);
  if (view.bits == 0) return decode_exact(page, side, rows);
  // The codes are read with a stride, so that each line would otherwise be waited for in turn.
  const Index bytes = Index{view.width} * kPageTokens * view.bits / 8;
  for (Index at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(view.matrix + at);
  unpack_rows(view, side, rows);
  for (int slot = page.start; slot < page.stop(); ++slot) {
    float* row = rows + Index{slot} * view.width;
    const std::uint16_t* anchor = view.anchors + Index{page.anchor_of(slot)} * view.width;
    const Floats scale = floats_of(splat_word(view.scales[slot]) << 16);
    const float gain = static_cast<float>(view.gains[slot]) * kGainUnit;
    for (int i = 0; i < view.width; i += kLanes) {
      store(row + i, mul_add(load(row + i), scale, load_as<DType::kBFloat16>(anchor + i) * gain));
    }
  }
  Floats* held = as_vectors(rows + Index{page.start} * view.width);
  unrotate_rows(held, page.count, view.width, 1 / kHeadroom);
  for (Index slot = page.start; view.balance != nullptr && slot < page.stop(); ++slot) {
    apply_balance(view.balance, rows + slot * view.width, view.width);
  }
  // Rounding can carry a value at the very end of float's range past it.
  constexpr float kLargest = std::numeric_limits<float>::max();
  const Index vectors = Index{page.count} * view.width / kLanes;
  for (Index i = 0; i < vectors; ++i) held[i] = clamp(held[i], -kLargest, kLargest);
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
