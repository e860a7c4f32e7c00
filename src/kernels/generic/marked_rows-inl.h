// Float16 rows with a record in their low bits; see rows/record.h. A word holds two channels.

constexpr Index kHalvesPerVector = 2 * kLanes;
constexpr std::uint32_t kSignBit = 1U << 31;

/// The low `planes` bits of both halves of a word.
constexpr std::uint32_t low_planes(int planes) { return ((1U << planes) - 1) * 0x10001U; }

/// A row's term of the digest. Terms are summed, so none waits for the one before.
TIGHTKV_INLINE Words digest_term(Words pairs, Index row) {
  const Words mixed = (pairs + static_cast<std::uint32_t>(row) * 0x85eb'ca6bU) * 0x9e37'79b1U;
  return mixed ^ (mixed >> 15);
}

void round_rows(const float* from, const MarkedRows& to) {
  constexpr auto kLargestHalf = __builtin_bit_cast(std::uint32_t, 65504.0F);
  const Index width = to.width;
  const Index values = to.count * width;
  std::uint16_t* halves = to.halves;
  for (Index i = 0; i < values; i += kLanes) {
    const auto bits = load<Words>(from + i);
    store_halves(halves + i,
                 floats_of((bits & kSignBit) | min(bits & ~kSignBit, splat_word(kLargestHalf))));
  }
  for (Index row = 0; to.dim != width && row < to.count; ++row) {
    std::fill(halves + row * width + to.dim, halves + (row + 1) * width, 0);
  }
  if (to.planes == 0) return;
  const std::uint32_t high = ~low_planes(to.planes);
  for (Index i = 0, count = to.count; i < width; i += kHalvesPerVector) {
    Words digest{};
    for (Index row = 0; row < count; ++row)
      digest += digest_term(load<Words>(halves + row * width + i) & high, row);
    store(to.digest + i / 2, digest);
  }
}

void hide_record(const MarkedRows& from, std::uint16_t* const* rows) {
  const MarkedRows own = from;  // Which no store can change.
  const Index width = own.width;
  const std::uint32_t low = low_planes(own.planes);
  for (Index row = 0, bit = 0; row < own.count; ++row, bit += own.planes) {
    if (rows[row] == nullptr) continue;
    std::uint16_t* halves = own.halves + row * width;
    std::uint16_t* target = own.dim == width ? rows[row] : halves;
    const std::uint16_t* words = own.record + (bit >> 4) * width;
    const auto shift = static_cast<int>(bit & 15);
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
  const std::uint16_t* padded[kPageTokens];
  for (Index row = 0; own.dim != width && row < own.count; ++row) {
    std::uint16_t* halves = own.halves + row * width;
    std::fill(std::copy_n(rows[row], own.dim, halves), halves + width, 0);
    padded[row] = halves;
  }
  if (own.dim != width) rows = padded;
  const std::uint32_t low = low_planes(own.planes);
  for (Index i = 0; i < width; i += kHalvesPerVector) {
    Words digest{};
    for (Index row = 0, line = 0; row < own.count; ++line) {
      Words words{};
      for (int shift = 0; shift < 16 && row < own.count; shift += own.planes, ++row) {
        const auto pairs = load<Words>(rows[row] + i);
        words |= (pairs & low) << shift;
        store(own.halves + row * width + i, pairs & ~low);
        digest += digest_term(pairs & ~low, row);
      }
      store(own.record + line * width + i, words);
    }
    store(own.digest + i / 2, digest);
  }
  // Half way to the largest number that the lost bits could have made, in a float's mantissa.
  const std::uint32_t half_way = ((1U << own.planes) - 1) << 12;
  for (Index i = 0; i < own.count * width; i += kLanes) {
    const Words least = bits_of(load_halves(own.halves + i));
    store(values + i, least | min(least & ~kSignBit, splat_word(half_way)));  // A zero stays one.
  }
}

/// The code whose level is nearest to `rest` * `density`. Integers clamp sooner than floats.
TIGHTKV_INLINE Words nearest_code(Floats rest, Floats density, float middle) {
  const Ints code = round_to_ints(mul_add(rest, density, splat(middle)));
  return Words(min(max(code, Ints{}), Ints{} + static_cast<std::int32_t>(2 * middle)));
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
