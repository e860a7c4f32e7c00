// The statistics behind query-aware rounding; see formats/moments.h.

/// Rotates a query and gives it the norm `norm`, unless it is 0.
inline void rotate_to_norm(float* query, int width, float norm) {
  rotate<Shape::kRow>(as_vectors(query), width,
                      1 / std::max(largest_magnitude(query, width), kTiny));
  scale_row(query, width, norm / std::sqrt(std::max(sum_of_squares(query, width), 0x1p-20F)));
}

void update_moments(const std::uint16_t* from, float decay, float* queries, int count, int width,
                    std::uint16_t* to) {
  const float norm = std::sqrt((1 - decay) * static_cast<float>(width) / static_cast<float>(count));
  for (Index i = 0; i < count; ++i) rotate_to_norm(queries + i * width, width, norm);

  constexpr int kRows = 8;  // Of one band, so of one length.
  for (int row = 0; row < width; row += kRows) {
    const int first = moments_first_column(row);
    const Index length = width - first;
    for (int column = first; column < width; column += kLanes) {
      const Index at = moments_offset(width, row) + column - first;
      Floats sums[kRows]{};
      if (decay != 0) {
        TIGHTKV_UNROLL
        for (int i = 0; i < kRows; ++i) sums[i] = load_halves(from + at + i * length) * decay;
      }
      for (const float* query = queries; query < queries + Index{count} * width; query += width) {
        TIGHTKV_UNROLL
        for (int i = 0; i < kRows; ++i) {
          sums[i] = mul_add(load(query + column), splat(query[row + i]), sums[i]);
        }
      }
      TIGHTKV_UNROLL
      for (int i = 0; i < kRows; ++i) store_halves(to + at + i * length, sums[i]);
    }
  }
}

/// Gaussian elimination. Entries left of the diagonal are never used, so whole vectors are safe.
void factor_moments(const std::uint16_t* moments, int width, float damping, float* feedback) {
  constexpr int kRows = 8;  // Of one band. They take all earlier pivots at once, in registers.
  Scratch scratch;
  auto* multiples = scratch.take<float>(Index{width} * kRows);  // [pivot][kRows]
  for (int top = 0; top < width; top += kRows) {
    float* rows = feedback + Index{top} * width;
    for (Index pivot = 0; pivot < top; ++pivot) {
      const float* pivot_row = feedback + pivot * width;
      for (int i = 0; i < kRows; ++i)
        multiples[pivot * kRows + i] = -pivot_row[top + i] * pivot_row[pivot];
    }
    const int band = moments_first_column(top);
    const int first = top / kLanes * kLanes;
    for (int column = first; column < width; column += kLanes) {
      const std::uint16_t* stored = moments + moments_offset(width, top) + column - band;
      Floats sums[kRows];
      TIGHTKV_UNROLL
      for (Index i = 0; i < kRows; ++i) sums[i] = load_halves(stored + i * (width - band));
      for (Index pivot = 0; pivot < top; ++pivot) {
        const Floats part = load(feedback + pivot * width + column);
        TIGHTKV_UNROLL
        for (int i = 0; i < kRows; ++i) {
          sums[i] = mul_add(part, splat(multiples[pivot * kRows + i]), sums[i]);
        }
      }
      TIGHTKV_UNROLL
      for (Index i = 0; i < kRows; ++i) store(rows + i * width + column, sums[i]);
    }
    for (Index i = 0; i < kRows; ++i) {
      float* pivot_row = rows + i * width;
      const float diagonal = std::max(pivot_row[top + i] + damping, damping / 2);
      const float inverse = 1 / diagonal;
      for (Index later = i + 1; later < kRows; ++later) {
        add_scaled_row(rows + later * width + first, pivot_row + first, width - first,
                       -pivot_row[top + later] * inverse);
      }
      scale_row(pivot_row + first, width - first, inverse);
      pivot_row[top + i] = diagonal;
    }
  }
}
