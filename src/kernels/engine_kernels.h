// The arithmetic of other engines' formats. Float rows are padded as `load_row` leaves them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/float8.h"
#include "formats/page.h"
#include "tightkv/array.h"

namespace tightkv::detail {

/// A code c stands for (c - zero_point) * scale.
struct Int8Group {
  float scale = 1;
  std::int8_t zero_point = 0;
};

/// E4M3 is gathered as float16 with its exponent as it is, and so this many times too small.
inline constexpr float kGatheredE4M3Factor = 256;

/// One head's keys or values for the tokens of a page, scattered over a caller's pool.
struct ScatteredRows {
  const std::byte* const* rows;  // [64], each `dim` dense elements, `offset` bytes further on.
  std::ptrdiff_t offset;
  ops::Element element;
  int dim;
  const std::byte* const* upcoming;  // [64]: rows to fetch meanwhile.
};

struct EngineKernels {
  /// Writes `from` / `scale` to `dim` dense bytes, as `Float8::encode` would.
  void (*store_float8)(const float* from, int dim, float scale, const Float8& type, std::byte* to);

  /// `codes` is padded like `from`.
  Int8Group (*quantize)(const float* from, int count, bool symmetric, std::int8_t* codes);

  /// Clamps magnitudes to `limit`. Both rows are padded.
  void (*dequantize)(const std::int8_t* codes, int count, Int8Group group, float limit, float* to);

  /// `row` = `weight` * `row` + `other_weight` * `other`
  void (*blend)(float* row, float weight, const float* other, float other_weight, int count);

  /// Fill an open page of the rows' own type, or of float16 from FP8. Padding must be zero already.
  void (*gather_keys)(const ScatteredRows& from, const PageView& page);
  void (*gather_values)(const ScatteredRows& from, const PageView& page);
};

}  // namespace tightkv::detail
