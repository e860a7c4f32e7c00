// Lays pages out for panels/product-inl.h, once for all the rows, and turns rows on their side.

/// What a multiplier's codes lack of their levels.
template <class Multiplier>
constexpr float level_offset(int bits) {
  return Multiplier::kCentred ? 0.5F : -middle_code(bits);
}

/// `codes` is packed as in formats/codes.h. Has an instance for each of kFormats that has codes.
template <Side kSide, std::size_t kFormat = 1>
void lay_out_codes(const std::uint32_t* codes, int bits, Operand to, Prefetcher& prefetcher) {
  constexpr int kBits = kFormats[kFormat].bits;
  if constexpr (kFormat + 1 < kFormats.size()) {
    if (bits != kBits) return lay_out_codes<kSide, kFormat + 1>(codes, bits, to, prefetcher);
  }
  using Multiplier = PanelDot<kSide, (kBits < 8)>;
  const Index columns = to.columns;
  for (Index first = 0; first < to.depth; first += kGroupQuads, codes += kBits * columns) {
    prefetcher.tick();
    for (Index column = 0; column < columns; column += kLanes) {
      Words quads[kGroupQuads];
      TIGHTKV_UNROLL
      for (int quad = 0; quad < kGroupQuads; ++quad) {
        quads[quad] = unpack_quad(kBits, codes + column, columns, quad);
        if constexpr (Multiplier::kCentred) {  // Subtracts with no borrow between bytes.
          quads[quad] = (quads[quad] + (128 - (1 << (kBits - 1))) * kEveryByte) ^ 128 * kEveryByte;
        }
        if (quad % 2 == 1) Multiplier::pair_up(quads[quad - 1], quads[quad]);
      }
      std::uint32_t* target = to.at(first, column);
      TIGHTKV_UNROLL
      for (Index quad = 0; quad < kGroupQuads; ++quad)
        store(target + quad * kBlockColumns, quads[quad]);
    }
  }
}

/// `matrix` is [lines][stride]. Whatever the operand has beyond those lines becomes 0.
template <DType kType>
void lay_out_floats(const std::byte* matrix, Index lines, Index stride, Operand to,
                    Prefetcher& prefetcher) {
  for (Index line = 0; line < to.depth; ++line) {
    if (line % kDepthStep == 0) prefetcher.tick();
    for (Index column = 0; column < to.columns; column += kBlockColumns) {
      std::uint32_t* target = to.at(line, column);
      const std::byte* from = matrix + (line * stride + column) * size_of(kType);
      TIGHTKV_UNROLL
      for (Index i = 0; i < kBlockColumns; i += kLanes) {
        store(target + i, line < lines ? load_as<kType>(from + i * size_of(kType)) : Floats{});
      }
    }
  }
}

inline void lay_out_floats(const std::byte* matrix, DType dtype, Index lines, Index stride,
                           Operand to, Prefetcher& prefetcher) {
  (dtype == DType::kFloat32 ? lay_out_floats<DType::kFloat32>
   : dtype == DType::kFloat16
       ? lay_out_floats<DType::kFloat16>
       : lay_out_floats<DType::kBFloat16>)(matrix, lines, stride, to, prefetcher);
}

/// The same from bfloat16, with two lines to a word.
inline void lay_out_pairs(const std::byte* matrix, Index lines, Index stride, Operand to,
                          Prefetcher& prefetcher) {
  const auto line_at = [&](Index line, Index column) TIGHTKV_INLINE_LAMBDA {
    return line < lines ? load_shorts(matrix + (line * stride + column) * 2) : Words{};
  };
  for (Index word = 0; word < to.depth; ++word) {
    if (word % kDepthStep == 0) prefetcher.tick();
    for (Index column = 0; column < to.columns; column += kLanes) {
      store(to.at(word, column), line_at(2 * word, column) | line_at(2 * word + 1, column) << 16);
    }
  }
}

/// Rounds `count` vectors, times `factor`, to bfloat16, and leaves two of them in each word.
inline void pack_pairs(const Floats* from, Index count, float factor, Words* to) {
  for (Index i = 0; i < count; i += 2) {
    const Words pair = bfloat16_of(from[i] * factor) | bfloat16_of(from[i + 1] * factor) << 16;
    store(to + i / 2, pair);
  }
}

/// The rows of a vector's lanes. Lanes past the last row repeat it, and so change no decision.
struct LaneRows {
  int first;
  int count;  // Of real ones.

  LaneRows(int vector, int rows) : first(vector * kLanes), count(std::min(kLanes, rows - first)) {}

  [[nodiscard]] Index operator[](int lane) const { return first + std::min(lane, count - 1); }

  template <class Value>
  [[nodiscard]] Floats gather(const Value& value_of_row) const {
    float lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = value_of_row((*this)[lane]);
    return load(lanes);
  }

  /// `rows` is [..][stride] of 32 bits, and is read in whole vectors.
  void to_panel(const void* rows, Index stride, Index words, Words* panel) const {
    for (Index word = 0; word < words; word += kLanes) {
      Words square[kLanes];
      TIGHTKV_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] =
            load<Words>(static_cast<const std::uint32_t*>(rows) + (*this)[lane] * stride + word);
      }
      transpose(square);
      std::copy_n(square, std::min<Index>(kLanes, words - word), panel + word);
    }
  }
};

/// A sealed side's factors, token by token.
struct TokenFactors {
  alignas(64) float scales[kPageTokens];
  alignas(64) float gains[kPageTokens];

  TIGHTKV_INLINE void open(const SideView& side) {
    for (Index slot = 0; slot < kPageTokens; slot += kLanes) {
      store(scales + slot, load_as<DType::kBFloat16>(side.scales + slot));
      store(gains + slot, to_floats(load_bytes(side.gains + slot)) * kGainUnit);
    }
  }
};

/// Whether to multiply a page's floats as they are, two at a time.
TIGHTKV_INLINE bool multiplies_pairs(const QueryRows& queries, const PageView& page) {
  return queries.bfloat16_unit != 0 && page.dtype == DType::kBFloat16 && page.turn == 0 &&
         page.stretch == 1 && BFloat16Dot::is_fast();
}
