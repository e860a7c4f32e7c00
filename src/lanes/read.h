// A lane's tokens as plain numbers, oldest first.
#pragma once

#include <cstdint>
#include <vector>

#include "lanes/layer_ref.h"
#include "tightkv/cache.h"

namespace tightkv::detail {

std::vector<std::int32_t> positions_of(const LayerConfig& config, const Lane& lane);

/// The same, as runs of consecutive positions.
std::vector<PositionRange> runs_of(const LayerConfig& config, const Lane& lane);

/// Kernels::decode, with keys as the page's turn makes them.
void decode_turned(const LayerRef& ref, const PageView& page, Side side, float* rows);

/// What of a token is read. A whole key is all that a query meets, so it includes any latent.
enum class Decoded : std::uint8_t { kKeys, kValues, kWholeKeys };

SideFormat shape_of(const LaneFormat& format, Decoded what);

/// Writes a whole key, [query width], from rows of the sides' widths.
void join_whole_key(const LaneFormat& format, const float* key, const float* value, float* to);

/// The same as `decode_turned`, into rows of the width of `what`.
void decode_rows(const LayerRef& ref, const PageView& page, Decoded what, float* rows);

/// Calls `visit(rows, count, index)` for each page: `count` such rows, of which the first is token
/// number `index` of those held. Only one page is ever decoded at a time.
template <class Visit>
void for_each_decoded(const LayerRef& ref, const Lane& lane, Decoded what, const Visit& visit) {
  const LaneFormat& format = ref.config.format;
  Scratch scratch;
  const std::size_t width = shape_of(format, what).width;
  auto* rows = scratch.take<float>(kPageTokens * width);
  std::size_t index = 0;
  for (const Page& page : lane.pages) {
    decode_rows(ref, PageView(format, page), what, rows);
    visit(static_cast<const float*>(rows) + page.start * width, int{page.count}, index);
    index += page.count;
  }
}

/// Calls `visit(row, index)` for each token held.
template <class Visit>
void for_each_token(const LayerRef& ref, const Lane& lane, Decoded what, const Visit& visit) {
  const SideFormat shape = shape_of(ref.config.format, what);
  for_each_decoded(ref, lane, what, [&](const float* rows, int count, std::size_t index) {
    for (int i = 0; i < count; ++i, rows += shape.width) {
      visit(std::span<const float>(rows, shape.dim), index + i);
    }
  });
}

/// The tokens that the newest one can see.
Tokens read_visible(const LayerRef& ref, const Lane& lane);

/// Refuses unless every lane holds the `tokens` positions from `start` on.
void check_held(const LayerRef& ref, std::int64_t start, std::int64_t tokens);

/// Writes one side of those positions to `out`, clamped to its type's range.
void read_side(const LayerRef& ref, Side side, std::int64_t start, const MutableTensor& out);

}  // namespace tightkv::detail
