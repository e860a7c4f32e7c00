// llama.cpp's quantized rows have no bits to spare for the marks of rows/marks.h. Each trip through
// a saved state would therefore round a token again. So a restored token keeps a *remainder* beside
// its pages: the few bits that it takes to give back the very bytes that came.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tightkv::llama {

/// One of ggml's quantized types. A block starts with a header, such as its scale.
struct BlockType {
  void (*to_floats)(const void* blocks, float* to, std::int64_t count);
  void (*from_floats)(const float* from, void* blocks, std::int64_t count);
  std::size_t numbers;
  std::size_t bytes;
  std::size_t header_bytes;
  /// A float16 scale, and then a signed byte for each number. Pages are too coarse to tell those,
  /// so the remainder has their lowest two bits too.
  bool has_byte_codes;

  /// The same type, for pages that are too coarse to tell any of it.
  [[nodiscard]] BlockType kept_whole() const {
    return {to_floats, from_floats, numbers, bytes, bytes, false};
  }

  [[nodiscard]] std::size_t bytes_of(std::size_t count) const { return count / numbers * bytes; }

  [[nodiscard]] std::size_t remainder_bytes_of(std::size_t count) const {
    return count / numbers * (header_bytes + (has_byte_codes ? numbers / 4 : 0));
  }

  /// These take the blocks of `count` numbers, which are at most a head's.
  void keep_remainder(const std::byte* blocks, std::size_t count, std::byte* remainder) const;

  /// `remainder` is null, or was kept of blocks that `from` are near to.
  void quantize(const float* from, std::size_t count, const std::byte* remainder,
                std::byte* blocks) const;
};

}  // namespace tightkv::llama
