// How a matrix of codes, [depth][columns], is packed. Depth is what a product sums over: channels
// for keys, tokens for values.
//
// A group of 32 consecutive codes of one column takes `bits` 32-bit words, and the matrix is stored
// as words[depth / 32][bits][columns]. A group is 8 quads of 4 codes, and the codes of a quad sit
// at the same bits of a word's four bytes. So a shift and a mask turn a vector of words, of any
// width, into the operand of a 4-way byte dot product whose lanes are columns: no sum crosses
// lanes.
#pragma once

#include <array>
#include <cstdint>

namespace tightkv::detail {

inline constexpr int kGroupCodes = 32;
inline constexpr int kQuadCodes = 4;
inline constexpr int kGroupQuads = kGroupCodes / kQuadCodes;

/// Some of a code's bits: `(byte >> shift) & mask` is `code & mask`.
struct Field {
  int word = 0;
  int shift = 0;
  std::uint32_t mask = 0;  // 0 if the field is unused.
};

/// Where a quad's codes are. At 3 bits a byte holds two codes, and the spare bits of three bytes
/// make up two more, which therefore have two fields.
constexpr std::array<Field, 2> fields_of(int bits, int quad) {
  if (bits == 3 && quad >= 6) return {{{quad - 6, 6, 0b011}, {2, quad - 2, 0b100}}};
  const int per_byte = 8 / bits;
  return {{{quad / per_byte, quad % per_byte * bits, (1U << bits) - 1}, {}}};
}

inline constexpr std::uint32_t kEveryByte = 0x01010101;

}  // namespace tightkv::detail
