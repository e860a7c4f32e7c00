// Turns a page back into floats, for `read` and for policies. Attention never does.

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
