// The packing of formats/codes.h, for kLanes columns at a time.

/// One quad of a group, a code to a byte. `group` is its first word; rows are `columns` apart.
template <class V = Words>
TIGHTKV_INLINE V unpack_quad(int bits, const std::uint32_t* group, Index columns, int quad) {
  const std::array<Field, 2> fields = fields_of(bits, quad);
  const V low = (load<V>(group + fields[0].word * columns) >> fields[0].shift) &
                (fields[0].mask * kEveryByte);
  if (fields[1].mask == 0) return low;
  return low | ((load<V>(group + fields[1].word * columns) >> fields[1].shift) &
                (fields[1].mask * kEveryByte));
}

/// `codes`: [depth], a code to a lane. Has an instance for each of kFormats that has codes.
template <std::size_t kFormat = 1>
void pack_codes(const Words* codes, int depth, int bits, std::uint32_t* words, Index columns) {
  constexpr int kBits = kFormats[kFormat].bits;
  if constexpr (kFormat + 1 < kFormats.size()) {
    if (bits != kBits) return pack_codes<kFormat + 1>(codes, depth, bits, words, columns);
  }
  for (int first = 0; first < depth; first += kGroupCodes, words += kBits * columns) {
    Words group[kBits]{};
    TIGHTKV_UNROLL
    for (int quad = 0; quad < kGroupQuads; ++quad) {
      const Words* four = codes + first + quad * kQuadCodes;
      const Words bytes = four[0] | four[1] << 8 | four[2] << 16 | four[3] << 24;
      const std::array<Field, 2> fields = fields_of(kBits, quad);
      group[fields[0].word] |= (bytes & (fields[0].mask * kEveryByte)) << fields[0].shift;
      group[fields[1].word] |= (bytes & (fields[1].mask * kEveryByte)) << fields[1].shift;
    }
    TIGHTKV_UNROLL
    for (Index word = 0; word < kBits; ++word) store(words + word * columns, group[word]);
  }
}

/// Writes the level of depth d to `levels[d * stride]`.
template <std::size_t kFormat = 1>
void unpack_levels(const std::uint32_t* words, Index columns, int depth, int bits, Floats* levels,
                   Index stride) {
  constexpr int kBits = kFormats[kFormat].bits;
  if constexpr (kFormat + 1 < kFormats.size()) {
    if (bits != kBits)
      return unpack_levels<kFormat + 1>(words, columns, depth, bits, levels, stride);
  }
  for (int first = 0; first < depth; first += kGroupCodes, words += kBits * columns) {
    TIGHTKV_UNROLL
    for (int quad = 0; quad < kGroupQuads; ++quad) {
      const Words bytes = unpack_quad(kBits, words, columns, quad);
      TIGHTKV_UNROLL
      for (int i = 0; i < kQuadCodes; ++i) {
        levels[(first + quad * kQuadCodes + i) * stride] =
            to_floats(Ints((bytes >> (8 * i)) & 0xffU)) - middle_code(kBits);
      }
    }
  }
}
