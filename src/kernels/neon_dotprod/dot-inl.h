constexpr Tile kCodeTile{4, 4};

/// Multiplies each lane of `lanes` by word number `index` of `words`. Neighbouring words share one
/// load, and the product names which it takes.
TIGHTKV_INLINE Ints dot_with_word(Ints sum, Words lanes, const void* words, int index) {
  const int8x16_t a = vreinterpretq_s8_u32(lanes);
  const int8x16_t b = vld1q_s8(static_cast<const std::int8_t*>(words) + index / 4 * 16);
  if (index % 4 == 0) return vdotq_laneq_s32(sum, a, b, 0);
  if (index % 4 == 1) return vdotq_laneq_s32(sum, a, b, 1);
  if (index % 4 == 2) return vdotq_laneq_s32(sum, a, b, 2);
  return vdotq_laneq_s32(sum, a, b, 3);
}

template <int kBits, bool kSigned>
struct Dot {
  static constexpr int kBias = kBits == 8 ? 128 : 0;  // sdot takes signed bytes on both sides.
  static constexpr bool kNarrow = false;

  TIGHTKV_INLINE static Ints add(Ints sum, Words codes, const std::int8_t* group, int quad) {
    return dot_with_word(sum, codes, group, quad);
  }
};
