// The rotation of formats/rotation.h, for a row (one token, its channels along the lanes) and for a
// column (kLanes tokens, a vector per channel).

enum class Shape : std::uint8_t { kRow, kColumn };

/// The Hadamard transform across `count` vectors, two stages to a pass over memory.
inline void butterflies(Floats* x, Index count) {
  Index step = 1;
  for (; step * 4 <= count; step *= 4) {
    for (Index base = 0; base < count; base += step * 4) {
      for (Index i = base; i < base + step; ++i) {
        const Floats a = x[i] + x[i + step];
        const Floats b = x[i] - x[i + step];
        const Floats c = x[i + 2 * step] + x[i + 3 * step];
        const Floats d = x[i + 2 * step] - x[i + 3 * step];
        x[i] = a + c;
        x[i + step] = b + d;
        x[i + 2 * step] = a - c;
        x[i + 3 * step] = b - d;
      }
    }
  }
  for (Index i = 0; i + step < count; ++i) {
    const Floats a = x[i];
    x[i] = a + x[i + step];
    x[i + step] = a - x[i + step];
  }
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

template <Shape kShape>
TIGHTKV_INLINE Floats rotation_signs(int stage, Index vector) {
  const float* signs = kRotationSigns[stage].data();
  return kShape == Shape::kRow ? load(signs + vector * kLanes) : splat(signs[vector]);
}

template <Shape kShape, bool kInverse>
void rotation_stage(Floats* x, int width, int stage, float factor) {
  constexpr int kChannels = kShape == Shape::kRow ? kLanes : 1;  // To a vector.
  const int block = rotation_block(width);
  const Index count = block / kChannels;
  x += stage * (width - block) / kChannels;
  // Scaling comes before the sums when it shrinks and after them when it grows: nothing overflows.
  const float norm = 1 / std::sqrt(static_cast<float>(block));
  for (Index i = 0; i < count; ++i) {
    x[i] *= kInverse ? splat(norm) : rotation_signs<kShape>(stage, i) * (norm * factor);
    if constexpr (kShape == Shape::kRow) x[i] = butterflies_in_vector(x[i]);
  }
  butterflies(x, count);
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

/// For a row that is aligned like a vector, as those of a Scratch are.
TIGHTKV_INLINE Floats* as_vectors(float* row) { return reinterpret_cast<Floats*>(row); }
