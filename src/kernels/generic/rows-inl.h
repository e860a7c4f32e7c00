// Between the caller's arrays, float rows and open pages.

inline void copy_strided(const std::byte* from, Index from_stride, std::byte* to, Index to_stride,
                         int count, DType dtype) {
  if (size_of(dtype) == 4) {
    for (Index i = 0; i < count; ++i)
      std::memcpy(to + 4 * i * to_stride, from + 4 * i * from_stride, 4);
  } else {
    for (Index i = 0; i < count; ++i)
      std::memcpy(to + 2 * i * to_stride, from + 2 * i * from_stride, 2);
  }
}

Magnitude load_row(const std::byte* from, DType dtype, std::int64_t stride, int dim, float* to) {
  const Index size = size_of(dtype);
  Words largest{};
  for (int first = 0; first < dim; first += kGroupCodes) {
    const std::byte* group = from + first * stride * size;
    std::byte gathered[kGroupCodes * sizeof(float)];
    if (stride != 1 || dim - first < kGroupCodes) {
      std::memset(gathered, 0, sizeof gathered);
      copy_strided(group, stride, gathered, 1, std::min(dim - first, kGroupCodes), dtype);
      group = gathered;
    }
    for (int i = 0; i < kGroupCodes; i += kLanes) {
      const Floats x = load_as(dtype, group + i * size);
      largest = max(magnitude_of(x), largest);
      store(to + first + i, x);
    }
  }
  return reduce<Reduction::kMax>(largest);
}

Magnitude store_row(const float* from, int dim, std::byte* to, DType dtype, std::int64_t stride) {
  const Index size = size_of(dtype);
  Words largest{};
  for (int first = 0; first < dim; first += kGroupCodes) {
    std::byte* group = to + first * stride * size;
    std::byte staged[kGroupCodes * sizeof(float)];
    const bool direct = stride == 1 && dim - first >= kGroupCodes;
    for (int i = 0; i < kGroupCodes; i += kLanes) {
      const Floats x = load(from + first + i);
      largest = max(magnitude_of(x), largest);
      store_as(dtype, (direct ? group : staged) + i * size, x);
    }
    if (!direct) copy_strided(staged, 1, group, stride, std::min(dim - first, kGroupCodes), dtype);
  }
  return reduce<Reduction::kMax>(largest);
}

/// Turns kLanes rows, `width` elements apart, into a column: a vector per channel, a lane per row.
TIGHTKV_INLINE void rows_to_column(const std::byte* rows, DType dtype, int width, Floats* column) {
  for (int channel = 0; channel < width; channel += kLanes) {
    Floats square[kLanes];
    TIGHTKV_UNROLL
    for (Index i = 0; i < kLanes; ++i) {
      square[i] = load_as(dtype, rows + (i * width + channel) * size_of(dtype));
    }
    transpose(square);
    TIGHTKV_UNROLL
    for (Index i = 0; i < kLanes; ++i) column[channel + i] = square[i];
  }
}

/// The reverse, for 32-bit lanes: the vector of channel c and row r goes to
/// `rows[r * row_stride + c / kLanes * vector_stride]`.
template <class V>
TIGHTKV_INLINE void column_to_rows(const V* column, int width, V* rows, Index row_stride,
                                   Index vector_stride) {
  for (int channel = 0; channel < width; channel += kLanes) {
    V square[kLanes];
    TIGHTKV_UNROLL
    for (Index i = 0; i < kLanes; ++i) square[i] = column[channel + i];
    transpose(square);
    TIGHTKV_UNROLL
    for (Index i = 0; i < kLanes; ++i) {
      store(rows + i * row_stride + channel / kLanes * vector_stride, square[i]);
    }
  }
}

/// Where a slot's key or value starts in a side that holds floats.
TIGHTKV_INLINE std::byte* exact_token(const PageView& page, Side side, Index slot) {
  const SideView& view = side_of(page, side);
  return view.matrix + slot * (side == Side::kKeys ? 1 : view.width) * size_of(page.dtype);
}

/// Another core may have had the page last, and columns cross it in an order that no prefetcher
/// follows.
inline void prefetch_exact(const PageView& page, Side side) {
  const SideView& view = side_of(page, side);
  const Index bytes = Index{page.capacity} * view.width * size_of(page.dtype);
  for (Index at = 0; at < bytes; at += 64) __builtin_prefetch(view.matrix + at, 0, 2);
}

/// Loads the kLanes tokens from `slot` on, as a column.
inline void load_exact_column(const PageView& page, Side side, int slot, Floats* column) {
  const std::byte* first = exact_token(page, side, slot);
  const int width = side_of(page, side).width;
  if (side == Side::kValues) return rows_to_column(first, page.dtype, width, column);
  const Index stride = Index{page.capacity} * size_of(page.dtype);
  const DType dtype = page.dtype;
  TIGHTKV_PRAGMA(GCC unroll 8)
  for (int i = 0; i < width; ++i) column[i] = load_as(dtype, first + i * stride);
}

/// One head's rows lie too far apart for the hardware's prefetcher.
TIGHTKV_INLINE void prefetch_row(const Tensor& tokens, Index token, int head) {
  if (token >= tokens.shape[0] || tokens.strides[2] != 1) return;
  const std::byte* row = row_of(tokens, token, head);
  const Index bytes = tokens.shape[2] * size_of(tokens.dtype);
  for (Index offset = 0; offset < bytes; offset += 64) __builtin_prefetch(row + offset);
  __builtin_prefetch(row + bytes - 1);
}

constexpr int kRowsAhead = 12;

/// Copies 16-bit tokens that already have the page's type and width, as many of them as make whole
/// vectors. Returns how many that was, and sets `largest`.
inline int copy_short_tokens(const Tensor& tokens, int head, Side side, const PageView& page,
                             int slot, Magnitude& largest) {
  constexpr int kBatch = 2 * kLanes;  // Tokens or channels to a vector.
  constexpr std::uint32_t kLow = 0xffff;
  const Index width = side_of(page, side).width;
  const int count = static_cast<int>(tokens.shape[0]) / kBatch * kBatch;
  const std::byte* rows = row_of(tokens, 0, head);
  const Index row_bytes = 2 * tokens.strides[0];
  const Index capacity = page.capacity;
  Words top{};  // The largest magnitude's bits, at the top of a word.
  const auto read = [&](Index token, Index channel) TIGHTKV_INLINE_LAMBDA {
    const auto pairs = load<Words>(rows + token * row_bytes + 2 * channel);
    top = max(max(pairs << 1, pairs << 17), top);
    return pairs;
  };
  for (int first = 0; first < count; first += kBatch) {
    for (int i = 0; i < kBatch; ++i) prefetch_row(tokens, first + i + kRowsAhead, head);
    std::byte* target = exact_token(page, side, slot + first);
    for (Index channel = 0; channel < width; channel += kBatch) {
      if (side == Side::kValues) {
        for (Index i = 0; i < kBatch; ++i)
          store(target + 2 * (i * width + channel), read(first + i, channel));
        continue;
      }
      Words squares[2][kLanes];  // Of the even channels and the odd, with two tokens to a word.
      for (Index i = 0; i < kLanes; ++i) {
        const Words earlier = read(first + 2 * i, channel);
        const Words later = read(first + 2 * i + 1, channel);
        squares[0][i] = (earlier & kLow) | later << 16;
        squares[1][i] = earlier >> 16 | (later & ~kLow);
      }
      for (Index odd = 0; odd < 2; ++odd) {
        transpose(squares[odd]);
        TIGHTKV_UNROLL
        for (Index i = 0; i < kLanes; ++i) {
          store(target + 2 * (channel + 2 * i + odd) * capacity, squares[odd][i]);
        }
      }
    }
  }
  const std::uint32_t bits = reduce<Reduction::kMax>(top) >> 17;
  largest = page.dtype == DType::kBFloat16 ? bits << 16
                                           : __builtin_bit_cast(Magnitude, from_float16(bits));
  return count;
}

Magnitude store_tokens(const Tensor& tokens, int head, Side side, const PageView& page, int slot) {
  const int width = side_of(page, side).width;
  const auto count = static_cast<int>(tokens.shape[0]);
  const Index stride = side == Side::kKeys ? page.capacity : 1;
  Scratch scratch;
  auto* rows = scratch.take<float>(Index{kLanes} * width);
  auto* column = scratch.take<Floats>(width);
  for (int token = 1; token < std::min(count, kRowsAhead); ++token)
    prefetch_row(tokens, token, head);
  Magnitude largest = 0;
  const bool as_stored = tokens.dtype == page.dtype && size_of(page.dtype) == 2 &&
                         tokens.shape[2] == width && tokens.strides[2] == 1;
  int token = as_stored ? copy_short_tokens(tokens, head, side, page, slot, largest) : 0;
  while (token < count) {
    // Keys are stored transposed, which is cheaper for a whole vector of them.
    const int batch = side == Side::kKeys && count - token >= kLanes ? kLanes : 1;
    for (Index i = 0; i < batch; ++i) {
      prefetch_row(tokens, token + i + kRowsAhead, head);
      largest = std::max(largest,
                         load_row(row_of(tokens, token + i, head), tokens.dtype, tokens.strides[2],
                                  static_cast<int>(tokens.shape[2]), rows + i * width));
    }
    std::byte* target = exact_token(page, side, slot + token);
    if (batch == 1) {
      store_row(rows, width, target, page.dtype, stride);
    } else {
      rows_to_column(reinterpret_cast<std::byte*>(rows), DType::kFloat32, width, column);
      for (Index i = 0; i < width; ++i) {
        store_as(page.dtype, target + i * stride * size_of(page.dtype), column[i]);
      }
    }
    token += batch;
  }
  return largest;
}
