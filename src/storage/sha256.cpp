// FIPS 180-4.
#include "storage/sha256.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace tightkv::detail {
namespace {

using ShaState = std::array<std::uint32_t, 8>;

constexpr std::size_t kShaBlockBytes = 64;

// The fractions of the first primes' square roots, and of their cube roots.
constexpr ShaState kShaStart{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                             0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
constexpr std::array<std::uint32_t, 64> kShaRounds{
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

void compress(ShaState& state, const std::byte* block) {
  using std::rotr;
  std::array<std::uint32_t, kShaRounds.size()> words{};
  for (std::size_t i = 0; i < kShaBlockBytes; ++i)
    words[i / 4] = words[i / 4] << 8 | std::to_integer<std::uint32_t>(block[i]);
  for (std::size_t i = 16; i < words.size(); ++i) {
    const std::uint32_t far = words[i - 15];
    const std::uint32_t near = words[i - 2];
    words[i] = words[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + words[i - 7] +
               (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }
  ShaState next = state;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = next;
    const std::uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) +
                                ((e & f) ^ (~e & g)) + kShaRounds[i] + words[i];
    const std::uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    next = {first + second, a, b, c, d + first, e, f, g};
  }
  for (std::size_t i = 0; i < state.size(); ++i) state[i] += next[i];
}

}  // namespace

std::array<std::byte, 32> sha256(std::span<const std::byte> bytes) {
  const std::uint64_t bits = std::uint64_t{8} * bytes.size();
  ShaState state = kShaStart;
  for (; bytes.size() >= kShaBlockBytes; bytes = bytes.subspan(kShaBlockBytes))
    compress(state, bytes.data());

  std::array<std::byte, 2 * kShaBlockBytes> rest{};
  *std::copy(bytes.begin(), bytes.end(), rest.begin()) = std::byte{0x80};
  const std::size_t end =
      bytes.size() + sizeof(bits) < kShaBlockBytes ? kShaBlockBytes : rest.size();
  for (std::size_t i = 0; i < sizeof(bits); ++i)
    rest[end - 1 - i] = static_cast<std::byte>(bits >> 8 * i);
  for (std::size_t start = 0; start < end; start += kShaBlockBytes)
    compress(state, rest.data() + start);

  std::array<std::byte, 32> result{};
  for (std::size_t i = 0; i < result.size(); ++i)
    result[i] = static_cast<std::byte>(state[i / 4] >> (24 - 8 * (i % 4)));
  return result;
}

}  // namespace tightkv::detail
