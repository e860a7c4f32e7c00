// Vector operations that need nothing from the instruction set but its types.

using Index = std::ptrdiff_t;

constexpr int kPageVectors = kPageTokens / kLanes;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kTiny = 0x1p-118F;  // A floor for divisors: 127 / kTiny is finite.

TIGHTKV_INLINE Floats splat(float x) { return x - Floats{}; }
TIGHTKV_INLINE Words splat_word(std::uint32_t x) { return x + Words{}; }
TIGHTKV_INLINE Words bits_of(Floats x) { return __builtin_bit_cast(Words, x); }
TIGHTKV_INLINE Floats floats_of(Words x) { return __builtin_bit_cast(Floats, x); }
TIGHTKV_INLINE Words magnitude_of(Floats x) { return bits_of(x) & 0x7fffffffU; }
TIGHTKV_INLINE Floats abs(Floats x) { return floats_of(magnitude_of(x)); }

/// `b` if either is NaN.
template <class V>
TIGHTKV_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
TIGHTKV_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

TIGHTKV_INLINE Floats clamp(Floats x, float low, float high) {
  return min(max(x, splat(low)), splat(high));
}

template <class V = Floats>
TIGHTKV_INLINE V load(const void* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class V>
TIGHTKV_INLINE void store(void* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

/// The slots of a page that its vector number `vector` covers, as floats.
TIGHTKV_INLINE Floats slots_of(int vector) {
  alignas(64) static constexpr float kLane[]{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kLane) + static_cast<float>(vector * kLanes);
}

TIGHTKV_INLINE Floats sqrt(Floats x) {
  float lanes[kLanes];
  store(lanes, x);
  for (float& lane : lanes) lane = std::sqrt(lane);
  return load(lanes);
}

/// The nearest bfloat16, ties to even, in the low half of each word.
TIGHTKV_INLINE Words bfloat16_of(Floats x) {
  const Words bits = bits_of(x);
  return (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
}

template <DType kType>
TIGHTKV_INLINE Floats load_as(const void* from) {
  if constexpr (kType == DType::kFloat32) return load(from);
  if constexpr (kType == DType::kFloat16) return load_halves(from);
  if constexpr (kType == DType::kBFloat16) return floats_of(load_shorts(from) << 16);
}

TIGHTKV_INLINE Floats load_as(DType dtype, const void* from) {
  if (dtype == DType::kFloat32) return load_as<DType::kFloat32>(from);
  return dtype == DType::kFloat16 ? load_as<DType::kFloat16>(from)
                                  : load_as<DType::kBFloat16>(from);
}

TIGHTKV_INLINE void store_as(DType dtype, void* to, Floats x) {
  if (dtype == DType::kFloat32) return store(to, x);
  return dtype == DType::kFloat16 ? store_halves(to, x) : store_shorts(to, bfloat16_of(x));
}

/// The lanes of four vectors as bytes, in order. An instruction set may overload it.
template <class V>
TIGHTKV_INLINE Words pack_bytes(V a, V b, V c, V d) {
  std::int8_t bytes[4 * kLanes];
  std::int8_t* next = bytes;
  for (const V x : {a, b, c, d}) store_bytes(std::exchange(next, next + kLanes), x);
  return load<Words>(bytes);
}

/// Lane i of the result is lane Pattern::source(i) of `a` followed by `b`.
template <class Pattern, class V, int... kLane>
TIGHTKV_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::source(kLane)...});
#endif
}

template <class Pattern, class V>
TIGHTKV_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>{});
}

/// Swaps the lanes that are kDistance apart.
template <int kDistance>
struct Exchange {
  static constexpr int source(int lane) { return lane ^ kDistance; }
};

/// From each run of 2 * kDistance lanes, the first or second half of a's and then the same of b's.
template <int kDistance, int kHalf>
struct Halves {
  static constexpr int source(int lane) {
    return (lane & ~kDistance) + kHalf * kDistance + ((lane & kDistance) != 0 ? kLanes : 0);
  }
};

/// Transposes a square of kLanes vectors.
template <class V, int kDistance = 1>
TIGHTKV_INLINE void transpose(V* square) {
  if constexpr (kDistance < kLanes) {
    TIGHTKV_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if ((i & kDistance) != 0) continue;
      const V a = square[i];
      const V b = square[i + kDistance];
      square[i] = shuffle<Halves<kDistance, 0>>(a, b);
      square[i + kDistance] = shuffle<Halves<kDistance, 1>>(a, b);
    }
    transpose<V, kDistance * 2>(square);
  }
}

template <Reduction kHow, class V>
TIGHTKV_INLINE V combine(V a, V b) {
  return kHow == Reduction::kSum ? a + b : max(a, b);
}

/// Combines the lanes that are a multiple of kDistance apart, leaving the result in each of them.
template <Reduction kHow, int kDistance, class V>
TIGHTKV_INLINE V fold(V x) {
  if constexpr (kDistance < kLanes) {
    return fold<kHow, kDistance * 2>(combine<kHow>(x, shuffle<Exchange<kDistance>>(x, x)));
  } else {
    return x;
  }
}

template <class V>
TIGHTKV_INLINE auto first_lane(V x) {
  if constexpr (kLanes == 1) {
    return x;
  } else {
    return x[0];
  }
}

template <Reduction kHow, class V>
TIGHTKV_INLINE auto reduce(V x) {
  return first_lane(fold<kHow, 1>(x));
}

template <Reduction kHow, int kDistance, class V>
TIGHTKV_INLINE V interleave_folded(V a, V b) {
  return combine<kHow>(shuffle<Halves<kDistance, 0>>(a, b), shuffle<Halves<kDistance, 1>>(a, b));
}

template <int kSource>
struct Broadcast {
  static constexpr int source(int /*lane*/) { return kSource; }
};

/// Fills each of up to four vectors with its own `reduce`, for the price of about two.
template <Reduction kHow, int kCount, class V>
TIGHTKV_INLINE void reduce_each(V (&x)[kCount]) {
  static_assert(kCount <= 4);
  if constexpr (kCount == 1) {
    x[0] = fold<kHow, 1>(x[0]);
  } else if constexpr (kLanes > 1) {
    const V low = interleave_folded<kHow, 1>(x[0], x[1]);
    const V high = interleave_folded<kHow, 1>(x[2 % kCount], x[3 % kCount]);
    const V all = fold<kHow, 4>(interleave_folded<kHow, 2>(low, high));
    x[0] = shuffle<Broadcast<0>>(all, all);
    x[1] = shuffle<Broadcast<1>>(all, all);
    if constexpr (kCount > 2) x[2] = shuffle<Broadcast<2>>(all, all);
    if constexpr (kCount > 3) x[3] = shuffle<Broadcast<3>>(all, all);
  }
}

template <int kCount, class V>
TIGHTKV_INLINE void copy_vectors(const V* from, V* to) {
  TIGHTKV_UNROLL
  for (int i = 0; i < kCount; ++i) to[i] = from[i];
}

TIGHTKV_INLINE void scale_vectors(Floats* x, Index count, Floats factor) {
  for (Index i = 0; i < count; ++i) x[i] *= factor;
}

TIGHTKV_INLINE void scale_row(float* row, int width, float factor) {
  for (int i = 0; i < width; i += kLanes) store(row + i, load(row + i) * factor);
}

/// `row` += `factor` * `other`
TIGHTKV_INLINE void add_scaled_row(float* row, const float* other, int width, float factor) {
  for (int i = 0; i < width; i += kLanes) {
    store(row + i, mul_add(load(other + i), splat(factor), load(row + i)));
  }
}

TIGHTKV_INLINE float largest_magnitude(const float* row, int width) {
  Floats largest{};
  for (int i = 0; i < width; i += kLanes) largest = max(abs(load(row + i)), largest);
  return reduce<Reduction::kMax>(largest);
}

TIGHTKV_INLINE float sum_of_squares(const float* row, int width) {
  Floats sum{};
  for (int i = 0; i < width; i += kLanes) sum = mul_add(load(row + i), load(row + i), sum);
  return reduce<Reduction::kSum>(sum);
}

/// Makes the compiler finish `x` here. Integer sums are associative, so it would otherwise put off
/// the additions of an unrolled loop, and spill every product. Arm's
/// products accumulate by themselves.
template <class V>
TIGHTKV_INLINE void pin([[maybe_unused]] V& x) {
#if defined(__x86_64__)
  if constexpr (kLanes > 1) asm("" : "+v"(x));
#endif
}

/// Keeps a pointer in a register of its own. The compiler would otherwise derive an address for
/// every offset from it, and run out of registers.
template <class T>
TIGHTKV_INLINE void pin_pointer(T*& pointer) {
  asm("" : "+r"(pointer));
}

#include "kernels/generic/panels/multiplier-inl.h"
