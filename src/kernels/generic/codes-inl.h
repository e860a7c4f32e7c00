// The packing of formats/codes.h, for kLanes columns at a time.

/// One quad of a group, a code to a byte. `group` is its first word; rows are `columns` apart.
TIGHTKV_INLINE Words unpack_quad(int bits, const std::uint32_t* group, Index columns, int quad) {
  const std::array<Field, 2> fields = fields_of(bits, quad);
  const Words low = (load<Words>(group + fields[0].word * columns) >> fields[0].shift) &
                    (fields[0].mask * kEveryByte);
  if (fields[1].mask == 0) return low;
  return low | ((load<Words>(group + fields[1].word * columns) >> fields[1].shift) &
                (fields[1].mask * kEveryByte));
}

/// `codes`: [depth], a code to a lane.
inline void pack_codes(const Words* codes, int depth, int bits, std::uint32_t* words,
                       Index columns) {
  for (int first = 0; first < depth; first += kGroupCodes, words += bits * columns) {
    Words group[8]{};
    for (Index quad = 0; quad < kGroupQuads; ++quad) {
      const Words* four = codes + first + quad * kQuadCodes;
      const Words bytes = four[0] | four[1] << 8 | four[2] << 16 | four[3] << 24;
      for (const Field& field : fields_of(bits, static_cast<int>(quad))) {
        group[field.word] |= (bytes & (field.mask * kEveryByte)) << field.shift;
      }
    }
    for (Index word = 0; word < bits; ++word) store(words + word * columns, group[word]);
  }
}

/// Writes the level of depth d to `levels[d * stride]`.
inline void unpack_levels(const std::uint32_t* words, Index columns, int depth, int bits,
                          Floats* levels, Index stride) {
  for (int first = 0; first < depth; first += kGroupCodes, words += bits * columns) {
    for (int quad = 0; quad < kGroupQuads; ++quad) {
      const Words bytes = unpack_quad(bits, words, columns, quad);
      for (int i = 0; i < kQuadCodes; ++i) {
        levels[(first + quad * kQuadCodes + i) * stride] =
            to_floats(Ints((bytes >> (8 * i)) & 0xffU)) - middle_code(bits);
      }
    }
  }
}
