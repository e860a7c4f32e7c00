// Turns a page back into floats, for `read` and for policies. Attention never does.

/// One side of a sealed page, with its per-token factors and its anchors as floats.
class SealedSide {
 public:
  SealedSide(int width, Scratch& scratch)
      : scales(scratch.take<Floats>(kPageVectors)),
        gains_(scratch.take<Floats>(Index{kMaxAnchors} * kPageVectors)),
        anchors_(scratch.take<float>(Index{kMaxAnchors} * width)),
        width_(width) {}

  TIGHTKV_INLINE void open(const PageView& page, const SideView& side) {
    for (Index v = 0; v < kPageVectors; ++v) {
      scales[v] = load_as<DType::kBFloat16>(side.scales + v * kLanes);
      gains_[v] = to_floats(load_bytes(side.gains + v * kLanes)) * kGainUnit;
    }
    for (int i = 0; i < page.anchors * width_; i += kLanes) {
      store(anchors_ + i, load_as<DType::kBFloat16>(side.anchors + i));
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
  [[nodiscard]] const float* anchor(Index id) const { return anchors_ + id * width_; }

  Floats* scales;  // [64]

 private:
  Floats* gains_;
  float* anchors_;
  int width_;
};

inline void decode_exact(const PageView& page, Side side, float* rows) {
  const int width = side_of(page, side).width;
  Scratch scratch;
  auto* column = scratch.take<Floats>(width);
  for (int slot = 0; slot < page.count; slot += kLanes) {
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
  unpack_rows(view, side, rows);
  Scratch scratch;
  SealedSide sealed(view.width, scratch);
  sealed.open(page, view);
  float scales[kPageTokens];
  std::memcpy(scales, sealed.scales, sizeof scales);
  for (int slot = 0; slot < page.count; ++slot) {
    float* row = rows + Index{slot} * view.width;
    scale_row(row, view.width, scales[slot]);
    add_scaled_row(row, sealed.anchor(page.anchor_of(slot)), view.width,
                   static_cast<float>(view.gains[slot]) * kGainUnit);
    unrotate<Shape::kRow>(as_vectors(row), view.width, 1 / kHeadroom);
    // Rounding can carry a value at the very end of float's range past it.
    constexpr float kLargest = std::numeric_limits<float>::max();
    for (int i = 0; i < view.width; i += kLanes) {
      store(row + i, clamp(load(row + i), -kLargest, kLargest));
    }
  }
}
