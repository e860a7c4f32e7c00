// The rotation of formats/rotation.h, for a row (one token, its channels along the lanes) and for a
// column (kLanes tokens, a vector per channel).

enum class Shape : std::uint8_t { kRow, kColumn };

template <int kRadix>
TIGHTKV_INLINE void butterflies_in_registers(Floats* v) {
  TIGHTKV_UNROLL
  for (int half = 1; half < kRadix; half *= 2) {
    TIGHTKV_UNROLL
    for (int i = 0; i < kRadix; ++i) {
      if ((i & half) != 0) continue;
      const Floats a = v[i];
      v[i] = a + v[i + half];
      v[i + half] = a - v[i + half];
    }
  }
}

/// The stages of the Hadamard transform that join kRadix vectors `step` apart, in registers.
/// `prepare(vector, index)` is applied as each is loaded.
template <int kRadix, class Prepare>
TIGHTKV_INLINE void butterfly_pass(Floats* x, Index count, Index step, const Prepare& prepare) {
  for (Index base = 0; base < count; base += step * kRadix) {
    for (Index first = base; first < base + step; ++first) {
      Floats v[kRadix];
      TIGHTKV_UNROLL
      for (Index i = 0; i < kRadix; ++i) v[i] = prepare(x[first + i * step], first + i * step);
      butterflies_in_registers<kRadix>(v);
      TIGHTKV_UNROLL
      for (Index i = 0; i < kRadix; ++i) x[first + i * step] = v[i];
    }
  }
}

struct Unchanged {
  TIGHTKV_INLINE Floats operator()(Floats x, Index /*index*/) const { return x; }
};

/// The Hadamard transform across `count` vectors, in as few passes over memory as registers allow.
/// So many `transforms` follow each other in `x`.
template <int kRadix = std::max(kLanes, 8), class Prepare>
void butterflies(Floats* x, Index count, Index step, const Prepare& prepare, Index transforms = 1) {
  if constexpr (kRadix > 1) {
    if (step * kRadix > count) return butterflies<kRadix / 2>(x, count, step, prepare, transforms);
  }
  butterfly_pass<kRadix>(x, count * transforms, step, prepare);
  if (step * kRadix < count) butterflies(x, count, step * kRadix, Unchanged{}, transforms);
}

template <int kDistance = 1, class V>
TIGHTKV_INLINE V butterflies_in_vector(V x) {
  if constexpr (kDistance < kLanes) {
    const V signs = shuffle<Halves<kDistance, 0>>(V(splat(1)), V(splat(-1)));
    return butterflies_in_vector<kDistance * 2>(
        mul_add(x, signs, shuffle<Exchange<kDistance>>(x, x)));
  } else {
    return x;
  }
}

/// The same for several vectors, a stage at a time, so that none waits for its last result.
template <int kCount, int kDistance = 1>
TIGHTKV_INLINE void butterflies_in_vectors(Floats* v) {
  if constexpr (kDistance < kLanes) {
    const Floats signs = shuffle<Halves<kDistance, 0>>(splat(1), splat(-1));
    TIGHTKV_UNROLL
    for (int i = 0; i < kCount; ++i)
      v[i] = mul_add(v[i], signs, shuffle<Exchange<kDistance>>(v[i], v[i]));
    butterflies_in_vectors<kCount, kDistance * 2>(v);
  }
}

template <Shape kShape>
TIGHTKV_INLINE Floats rotation_signs(int stage, Index vector) {
  const float* signs = kRotationSigns[stage].data();
  return kShape == Shape::kRow ? load(signs + vector * kLanes) : splat(signs[vector]);
}

/// What comes before the butterflies between vectors.
template <Shape kShape, bool kInverse>
struct FirstStep {
  int stage;
  float factor;

  TIGHTKV_INLINE Floats operator()(Floats x, Index index) const {
    x = (kInverse ? x : x * rotation_signs<kShape>(stage, index)) * factor;
    return kShape == Shape::kRow ? butterflies_in_vector(x) : x;
  }
};

template <Shape kShape, bool kInverse>
void rotation_stage(Floats* x, int width, int stage, float factor) {
  constexpr int kChannels = kShape == Shape::kRow ? kLanes : 1;  // To a vector.
  const int block = rotation_block(width);
  const Index count = block / kChannels;
  x += stage * (width - block) / kChannels;
  // Scaling comes before the sums when it shrinks and after them when it grows: nothing overflows.
  const float norm = 1 / std::sqrt(static_cast<float>(block));
  butterflies(x, count, 1, FirstStep<kShape, kInverse>{stage, kInverse ? norm : norm * factor});
  if constexpr (kInverse) {
    for (Index i = 0; i < count; ++i) x[i] *= rotation_signs<kShape>(stage, i) * factor;
  }
}

template <Shape kShape>
void scale_beyond_first_block(Floats* x, int width, float factor) {
  constexpr int kChannels = kShape == Shape::kRow ? kLanes : 1;
  for (int i = rotation_block(width) / kChannels; i < width / kChannels; ++i) x[i] *= factor;
}

/// x = rotate(`factor` * x)
template <Shape kShape>
void rotate(Floats* x, int width, float factor) {
  rotation_stage<kShape, false>(x, width, 0, factor);
  if (rotation_block(width) == width) return;
  scale_beyond_first_block<kShape>(x, width, factor);
  rotation_stage<kShape, false>(x, width, 1, 1);
}

/// x = `factor` * unrotate(x)
template <Shape kShape>
void unrotate(Floats* x, int width, float factor) {
  if (rotation_block(width) != width) {
    rotation_stage<kShape, true>(x, width, 1, 1);
    scale_beyond_first_block<kShape>(x, width, factor);
  }
  rotation_stage<kShape, true>(x, width, 0, factor);
}

/// `rotate` for rows that follow each other.
inline void rotate_rows(Floats* x, Index rows, int width, float factor) {
  const Index vectors = width / kLanes;
  if (rotation_block(width) != width) {
    for (Index row = 0; row < rows; ++row) rotate<Shape::kRow>(x + row * vectors, width, factor);
    return;
  }
  const float norm = factor / std::sqrt(static_cast<float>(width));
  const auto first_step = [&](Floats v, Index index) TIGHTKV_INLINE_LAMBDA {
    return FirstStep<Shape::kRow, false>{0, norm}(v, index & (vectors - 1));
  };
  butterflies(x, vectors, 1, first_step, rows);
}

/// For a row that is aligned like a vector, as those of a Scratch are.
TIGHTKV_INLINE Floats* as_vectors(float* row) { return reinterpret_cast<Floats*>(row); }
