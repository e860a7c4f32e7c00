// Float16 rows with a record in their low bits; see rows/record.h. A word holds two channels.

constexpr Index kHalvesPerVector = 2 * kLanes;

/// The low `planes` bits of both halves of a word.
constexpr std::uint32_t low_planes(int planes) { return ((1U << planes) - 1) * 0x10001U; }

TIGHTKV_INLINE void digest_pairs(Words pairs, std::uint32_t* digest) {
  const Words mixed = (load<Words>(digest) ^ pairs) * 0x9e3779b1U;
  store(digest, mixed ^ (mixed >> 15));
}

void round_rows(const float* from, const MarkedRows& to) {
  constexpr float kLargestHalf = 65504;
  const Index width = to.width;
  const Index values = to.count * width;
  std::uint16_t* halves = to.halves;
  for (Index i = 0; i < values; i += kLanes) {
    store_halves(halves + i, clamp(load(from + i), -kLargestHalf, kLargestHalf));
  }
  for (Index row = 0; to.dim != width && row < to.count; ++row) {
    std::fill(halves + row * width + to.dim, halves + (row + 1) * width, 0);
  }
  if (to.planes == 0) return;
  const std::uint32_t high = ~low_planes(to.planes);
  std::uint32_t* digest = to.digest;
  for (const std::uint16_t* row = halves; row != halves + values; row += width) {
    for (Index i = 0; i < width; i += kHalvesPerVector)
      digest_pairs(load<Words>(row + i) & high, digest + i / 2);
  }
}

void hide_record(const MarkedRows& from, std::uint16_t* const* rows) {
  const MarkedRows own = from;  // Which no store can change.
  const Index width = own.width;
  const std::uint32_t low = low_planes(own.planes);
  for (Index row = 0; row < own.count; ++row) {
    if (rows[row] == nullptr) continue;
    std::uint16_t* halves = own.halves + row * width;
    std::uint16_t* target = own.dim == width ? rows[row] : halves;
    const std::uint16_t* words = own.record + row * own.planes / 16 * width;
    const auto shift = static_cast<int>(row * own.planes % 16);
    for (Index i = 0; i < width; i += kHalvesPerVector) {
      store(target + i,
            (load<Words>(halves + i) & ~low) | ((load<Words>(words + i) >> shift) & low));
    }
    if (target == halves) std::memcpy(rows[row], halves, sizeof(*halves) * own.dim);
  }
}

void reveal_record(const std::uint16_t* const* rows, const MarkedRows& to, float* values) {
  const MarkedRows own = to;  // Which no store can change.
  const Index width = own.width;
  const std::uint32_t low = low_planes(own.planes);
  for (Index row = 0; row < own.count; ++row) {
    std::uint16_t* halves = own.halves + row * width;
    const std::uint16_t* source = rows[row];
    if (own.dim != width) {
      std::fill(std::copy_n(source, own.dim, halves), halves + width, 0);
      source = halves;
    }
    std::uint16_t* words = own.record + row * own.planes / 16 * width;
    const auto shift = static_cast<int>(row * own.planes % 16);
    for (Index i = 0; i < width; i += kHalvesPerVector) {
      const auto pairs = load<Words>(source + i);
      store(words + i, load<Words>(words + i) | (pairs & low) << shift);
      store(halves + i, pairs & ~low);
      digest_pairs(pairs & ~low, own.digest + i / 2);
    }
  }
  // Half way to the largest number that the lost bits could have made, in a float's mantissa.
  const std::uint32_t half_way = ((1U << own.planes) - 1) << 12;
  for (Index i = 0; i < own.count * width; i += kLanes) {
    const Floats least = load_halves(own.halves + i);
    store(values + i, least == 0.0F ? least : floats_of(bits_of(least) | half_way));
  }
}

/// The code whose level is nearest to `rest` * `density`.
TIGHTKV_INLINE Words nearest_code(Floats rest, Floats density, float middle) {
  return Words(round_to_ints(clamp(mul_add(rest, density, splat(middle)), 0, 2 * middle)));
}

inline void snap_keys(const float* rows, int count, const SideView& keys, const float* anchor,
                      const float* densities, Scratch& scratch) {
  const Index width = keys.width;
  const float middle = middle_code(keys.bits);
  auto* column = scratch.take<Floats>(width);
  auto* codes = scratch.take<Words>(width);
  auto* inverses = scratch.take<float>(width);
  for (Index i = 0; keys.balance != nullptr && i < width; ++i)
    inverses[i] = 1 / balance_factor(keys.balance[i]);
  for (Index slot = 0; slot < count; slot += kLanes) {
    rows_to_column(reinterpret_cast<const std::byte*>(rows + slot * width), DType::kFloat32,
                   keys.width, column);
    for (Index i = 0; keys.balance != nullptr && i < width; ++i) column[i] *= inverses[i];
    rotate<Shape::kColumn>(column, keys.width, kHeadroom);
    const Floats gains = to_floats(load_bytes(keys.gains + slot)) * -kGainUnit;
    const Floats density = load(densities + slot);
    for (Index i = 0; i < width; ++i)
      codes[i] = nearest_code(mul_add(gains, splat(anchor[i]), column[i]), density, middle);
    pack_codes(codes, keys.width, keys.bits, keys.words() + slot, kPageTokens);
  }
}

inline void snap_values(float* rows, int count, const SideView& values, const float* anchor,
                        const float* densities, Scratch& scratch) {
  const Index width = values.width;
  const float middle = middle_code(values.bits);
  auto* codes = scratch.take<Words>(kPageTokens);
  rotate_rows(as_vectors(rows), count, values.width, kHeadroom);
  alignas(64) float gains[kPageTokens];
  for (Index slot = 0; slot < kPageTokens; slot += kLanes) {
    store(gains + slot, to_floats(load_bytes(values.gains + slot)) * -kGainUnit);
  }
  std::fill(codes + count, codes + kPageTokens, Words{});
  for (Index channel = 0; channel < width; channel += kLanes) {
    const Floats part = load(anchor + channel);
    for (Index slot = 0; slot < count; ++slot) {
      const Floats rest = mul_add(splat(gains[slot]), part, load(rows + slot * width + channel));
      codes[slot] = nearest_code(rest, splat(densities[slot]), middle);
    }
    pack_codes(codes, kPageTokens, values.bits, values.words() + channel, width);
  }
}

void snap_to_codes(float* rows, const PageView& sealed, Side side) {
  const SideView& view = side_of(sealed, side);
  Scratch scratch;
  auto* anchor = scratch.take<float>(view.width);
  auto* densities = scratch.take<float>(kPageTokens);
  load_row(reinterpret_cast<const std::byte*>(view.anchors), DType::kBFloat16, 1, view.width,
           anchor);
  for (Index slot = 0; slot < kPageTokens; slot += kLanes) {
    store(densities + slot,
          1.0F / max(load_as<DType::kBFloat16>(view.scales + slot), splat(kTiny)));
  }
  if (side == Side::kValues)
    return snap_values(rows, sealed.count, view, anchor, densities, scratch);
  std::fill(rows + Index{sealed.count} * view.width,
            rows + Index{round_up<int>(sealed.count, kLanes)} * view.width, 0.0F);
  snap_keys(rows, sealed.count, view, anchor, densities, scratch);
}
