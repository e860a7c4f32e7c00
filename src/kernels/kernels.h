// The arithmetic of the cache. Kernels own nothing: callers bring memory, threads and ranges.
// Float rows are padded with zeros to their side's `width`.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "common/scratch.h"
#include "formats/moments.h"
#include "formats/page.h"
#include "kernels/engine_kernels.h"
#include "kernels/softmax_state.h"
#include "tightkv/options.h"
#include "tightkv/tensor.h"

namespace tightkv::detail {

enum class Side : std::uint8_t { kKeys, kValues };

inline const SideView& side_of(const PageView& page, Side side) {
  return side == Side::kKeys ? page.keys : page.values;
}

/// Where attention notes how much its last rows weigh each page: the logarithm of the page's sum of
/// 2^logit, to within 0.1. A page that a row does not see keeps its entry, or gets a very low one.
struct PageWeights {
  float* data = nullptr;  // [pages][stride]; null for none.
  std::ptrdiff_t stride = 0;
  std::ptrdiff_t first_row = 0;  // The row of column 0, which may be an earlier block's.
  const std::int32_t* numbers =
      nullptr;  // [pages]: their lines in `data`, if they are not in order.

  [[nodiscard]] PageWeights from_page(std::size_t first) const {
    if (data == nullptr) return {};
    return {data + static_cast<std::ptrdiff_t>(first) * stride, stride, first_row};
  }

  void note(std::ptrdiff_t page, std::ptrdiff_t row, float sum, float reference) const {
    if (row < first_row) return;
    // A float's bits are in line with its logarithm.
    const float log_sum = static_cast<float>(std::bit_cast<std::int32_t>(sum)) * 0x1p-23F - 127;
    data[(numbers != nullptr ? numbers[page] : page) * stride + row - first_row] =
        reference + log_sum;
  }
};

/// Queries that read the same lane.
struct QueryRows {
  const float* data = nullptr;  // [count][query width], scaled to give logits in units of log 2.
  int count = 0;
  const std::int32_t* oldest = nullptr;  // [count], ascending: the first position each one sees.
  const std::int32_t* newest = nullptr;  // [count], ascending: the last.
  float softcap = 0;                     // In the logits' units; 0 for none.
  const Rope* rope = nullptr;            // Needed if any page has a `turn`.
  const float* offsets = nullptr;        // [64]: added to each page's logits, after the cap.
  const float* rivals = nullptr;         // [count], for `weigh`: a logit that joins each softmax.
  /// For `attend`: a sealed page's value codes may go unread if its weight is below this share of
  /// the softmax's sum so far, in a row and its neighbours. Its anchors stand in.
  float skip_share = 0;
  /// For `attend`: if not 0, `data` are bfloat16 numbers times this, and the result will be rounded
  /// to bfloat16, so that products of that type lose nothing that shows.
  float bfloat16_unit = 0;
  PageWeights page_weights{};  // For `attend`.
};

struct EncodeOptions {
  float gaussian_step = 0;
  bool anchor_given = false;        // The target page already holds the anchor to use.
  const float* feedback = nullptr;  // From `factor_moments`, for query-aware rounding.
};

/// Float16 rows whose lowest `planes` bits carry a record. Row r has the bits from r * `planes` on
/// of each column of the record, counting down that column's 16-bit words.
struct MarkedRows {
  int count = 0;
  int dim = 0;
  int width = 0;
  int planes = 0;                   // 0, 1, 2 or 4.
  std::uint16_t* halves = nullptr;  // [count][width]
  std::uint16_t* record = nullptr;  // [count * planes / 16, rounded up][width]
  std::uint32_t* digest = nullptr;  // [width / 2]: of the rows' other bits.
};

/// Keeps the angles of `turn_keys_apart` within 1e-5 radians.
inline constexpr std::int64_t kMostTurnApart = 1 << 13;

enum class Reduction : std::uint8_t { kSum, kMax };

struct Kernels {
  /// Reads `dim` elements, `stride` apart, and pads them. Returns the largest magnitude.
  Magnitude (*load_row)(const std::byte* from, DType dtype, std::int64_t stride, int dim,
                        float* to);

  /// The reverse. Returns the largest magnitude, before rounding.
  Magnitude (*store_row)(const float* from, int dim, std::byte* to, DType dtype,
                         std::int64_t stride);

  /// Writes `tokens[:, head]` into an open page from `slot` on. Returns the largest magnitude.
  Magnitude (*store_tokens)(const Tensor& tokens, int head, Side side, const PageView& page,
                            int slot);

  /// How much each channel varies among the keys of a full open page, as a standard deviation that
  /// a few large keys do not sway. `spreads`: [width].
  void (*key_spreads)(const PageView& open, float* spreads);

  /// Quantizes one side of an open page into a page with one anchor, which already holds any
  /// balance. Both start at slot 0.
  void (*encode)(const PageView& open, const PageView& sealed, Side side,
                 const EncodeOptions& options);

  /// Writes the slots that count, of one side of any page, to `rows`, [64][width]. Keys come as
  /// they are stored, without the page's `turn`.
  void (*decode)(const PageView& page, Side side, float* rows);

  /// Fills `to.halves` and `to.digest` from floats, [count][width], clamped to float16's range.
  void (*round_rows)(const float* from, const MarkedRows& to);

  /// Writes each of the rows, with its part of the record, to where `rows` says, unless that is
  /// null.
  void (*hide_record)(const MarkedRows& from, std::uint16_t* const* rows);

  /// The reverse of both. `values`: [count][width].
  void (*reveal_record)(const std::uint16_t* const* rows, const MarkedRows& to, float* values);

  /// Finds the codes that `decode` made `rows` from, [64][width], which it overwrites. The page
  /// starts at slot 0, and already has its one anchor, its balance, its gains and its scales.
  void (*snap_to_codes)(float* rows, const PageView& sealed, Side side);

  /// Moves embedded queries or keys, `rows`[count][width], `by` positions later.
  void (*turn)(const Rope& rope, std::int64_t by, float* rows, int count, int width);

  /// The same, and multiplies their rotary channels by `stretch`.
  void (*turn_and_stretch)(const Rope& rope, std::int64_t by, float stretch, float* rows, int count,
                           int width);

  /// Writes any page's `keys` as floats, [width][64], each moved by its slot's entry of `turns`,
  /// which is at most kMostTurnApart in size.
  void (*turn_keys_apart)(const PageView& page, const Rope& rope, const std::int32_t* turns,
                          float* keys);

  /// Adds the tokens of `pages` that each query sees to its softmax.
  void (*attend)(const LaneFormat& format, std::span<const Page> pages, const QueryRows& queries,
                 const SoftmaxState& state);

  /// Folds each query's softmax over `pages` into `weights`, [pages][64].
  void (*weigh)(const LaneFormat& format, std::span<const Page> pages, const QueryRows& queries,
                Reduction reduction, float* weights);

  /// `to` = `decay` * `from` + (1 - `decay`) * the mean of q q^T, over `queries` ([count][width],
  /// overwritten) rotated and scaled to a mean square of 1. `from` is unread if `decay` is 0.
  void (*update_moments)(const std::uint16_t* from, float decay, float* queries, int count,
                         int width, std::uint16_t* to);

  /// Factors moments + damping * I as U^T D U, with U unit upper triangular. `feedback`,
  /// [width][width], receives U, but with D on its diagonal.
  void (*factor_moments)(const std::uint16_t* moments, int width, float damping, float* feedback);

  /// `out`[rows][columns] += `a`[rows][depth] * `b`[depth][columns]; 16 divides `columns`.
  void (*multiply)(const float* a, const float* b, int rows, int depth, int columns, float* out);

  const EngineKernels* engines;
};

/// Those of `tightkv::isa()`.
const Kernels& active_kernels();

}  // namespace tightkv::detail
