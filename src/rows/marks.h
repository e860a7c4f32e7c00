// Engines save a cache as float16 rows. Encoding decoded rows anew gives other codes, and the
// errors of such trips add up. But a sealed token lies on its page's grid, so its anchor, balance,
// gain and scale are enough to find its codes again. Those travel in the lowest bits of the rows,
// which any engine can still read as plain numbers.
//
// The lowest bit of a row's first channels is set aside: kMarkChannels of them for its Mark, and
// any number more for the engine. The other channels carry records; see rows/record.h.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats/page.h"

namespace tightkv::detail {

inline constexpr int kMarkChannels = 4;

/// What a row of keys is. A row of values is what its key is, and has a mark only in a group.
enum class Mark : std::uint8_t {
  kInGroup,  // It was sealed, with the same anchor as the row before it.
  kOpen,     // These three were floats, of each Precision in turn.
  kOpenToEightBits,
  kOpenForGood,
  kStartsGroup = 8,  // Plus the number of planes of the group's record.
};

constexpr Mark mark_of(Precision precision) {
  return static_cast<Mark>(static_cast<int>(Mark::kOpen) + static_cast<int>(precision));
}

/// 0 unless the row starts a group.
constexpr int planes_of(Mark mark) {
  const int planes = static_cast<int>(mark) - static_cast<int>(Mark::kStartsGroup);
  return planes == 1 || planes == 2 || planes == 4 ? planes : 0;
}

/// That of a row that is not taken as part of a group. One that was sealed is not rounded again.
constexpr Precision precision_of(Mark mark) {
  if (mark == Mark::kOpen) return Precision::kFormat;
  return mark == Mark::kOpenToEightBits ? Precision::kEightBits : Precision::kFloats;
}

inline constexpr std::uint64_t kLowestOfFour = 0x0001'0001'0001'0001;

/// The lowest bits of four channels, as a number.
inline unsigned read_nibble(const std::uint16_t* channels) {
  std::uint64_t four = 0;
  std::memcpy(&four, channels, sizeof four);
  return static_cast<unsigned>((four & kLowestOfFour) * 0x0001'0002'0004'0008 >> 48) & 15;
}

inline void write_nibble(std::uint16_t* channels, unsigned nibble) {
  std::uint64_t four = 0;
  std::memcpy(&four, channels, sizeof four);
  four = (four & ~kLowestOfFour) | (nibble * std::uint64_t{0x2000'4000'8001} & kLowestOfFour);
  std::memcpy(channels, &four, sizeof four);
}

inline Mark read_mark(const std::uint16_t* row) { return static_cast<Mark>(read_nibble(row)); }

}  // namespace tightkv::detail
