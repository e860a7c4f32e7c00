#include "lanes/read.h"

#include <bit>
#include <cstring>

#include "common/errors.h"
#include "lanes/filing.h"

namespace tightkv::detail {
namespace {

constexpr std::size_t kPagesPerTask = 4;
constexpr std::int64_t kValuesWorthReadingOnThreads = 1 << 16;

/// Writes the slots [begin, end), whose positions are consecutive, to one head of `out`.
void copy_slots(const LayerRef& ref, const PageView& page, Side side, int begin, int end,
                const MutableTensor& out, int head) {
  const int width = side_of(page, side).width;
  const std::ptrdiff_t size = size_of(out.dtype);
  Scratch scratch;
  auto* rows = scratch.take<float>(std::size_t{kPageTokens} * width);
  decode_turned(ref, page, side, rows);

  const std::span<float> values(rows + std::ptrdiff_t{begin} * width,
                                rows + std::ptrdiff_t{end} * width);
  auto* converted = scratch.take<std::byte>(values.size() * size);
  const auto convert = [&] {
    return ref.runtime.kernels.store_row(values.data(), static_cast<int>(values.size()), converted,
                                         out.dtype, 1);
  };
  if (convert() >= overflow_of(out.dtype)) {
    const auto limit = std::bit_cast<float>(overflow_of(out.dtype) - 1);
    for (float& value : values) value = std::clamp(value, -limit, limit);
    convert();
  }

  const std::int64_t run = out.strides[2] == 1 ? out.shape[2] : 1;
  for (std::int64_t token = 0; token < end - begin; ++token) {
    for (std::int64_t channel = 0; channel < out.shape[2]; channel += run) {
      std::memcpy(row_of(out, token, head) + channel * out.strides[2] * size,
                  converted + (token * width + channel) * size, run * size);
    }
  }
}

}  // namespace

std::vector<std::int32_t> positions_of(const LayerConfig& config, const Lane& lane) {
  std::vector<std::int32_t> positions;
  positions.reserve(lane.held);
  for (const Page& page : lane.pages) {
    const PageView view(config.format, page);
    for (int slot = page.start; slot < page.stop(); ++slot)
      positions.push_back(view.position(slot));
  }
  return positions;
}

std::vector<PositionRange> runs_of(const LayerConfig& config, const Lane& lane) {
  std::vector<PositionRange> runs;
  for (const Page& page : lane.pages) {
    const PageView view(config.format, page);
    const int step = page.listed || page.gaps != 0 ? 1 : page.count;
    for (int slot = page.start; slot < page.stop(); slot += step) {
      const std::int64_t position = view.position(slot);
      if (runs.empty() || runs.back().stop != position) runs.push_back({position, position});
      runs.back().stop += step;
    }
  }
  return runs;
}

void decode_turned(const LayerRef& ref, const PageView& page, Side side, float* rows) {
  Scratch scratch;
  const LaneFormat& format = ref.config.format;
  const Page& entry = page;
  ref.runtime.kernels.decode(
      page.filed ? PageView(format, fetched(ref.runtime.pool, format, {&entry, 1}, scratch)[0])
                 : page,
      side, rows);
  if (side != Side::kKeys || (page.turn == 0 && page.stretch == 1)) return;
  const int width = page.keys.width;
  ref.runtime.kernels.turn_and_stretch(*ref.config.rope, page.turn, page.stretch,
                                       rows + std::ptrdiff_t{page.start} * width, page.count,
                                       width);
}

SideFormat shape_of(const LaneFormat& format, Decoded what) {
  if (what == Decoded::kWholeKeys) return format.queries();
  return what == Decoded::kKeys ? format.keys : format.values;
}

void join_whole_key(const LaneFormat& format, const float* key, const float* value, float* to) {
  if (!format.latent) return void(std::copy_n(key, format.keys.width, to));
  float* end = std::copy_n(value, format.values.dim, std::copy_n(key, format.keys.dim, to));
  std::fill(end, to + format.queries().width, 0.0F);
}

void decode_rows(const LayerRef& ref, const PageView& page, Decoded what, float* rows) {
  const LaneFormat& format = ref.config.format;
  if (what != Decoded::kWholeKeys || !format.latent)
    return decode_turned(ref, page, what == Decoded::kValues ? Side::kValues : Side::kKeys, rows);
  Scratch scratch;
  auto* keys = scratch.take<float>(std::size_t{kPageTokens} * format.keys.width);
  auto* values = scratch.take<float>(std::size_t{kPageTokens} * format.values.width);
  decode_turned(ref, page, Side::kKeys, keys);
  decode_turned(ref, page, Side::kValues, values);
  for (std::ptrdiff_t slot = page.start; slot < page.stop(); ++slot) {
    join_whole_key(format, keys + slot * format.keys.width, values + slot * format.values.width,
                   rows + slot * format.queries().width);
  }
}

Tokens read_visible(const LayerRef& ref, const Lane& lane) {
  const std::vector<std::int32_t> held = positions_of(ref.config, lane);
  const std::int64_t oldest = ref.config.oldest_seen(ref.layer.length - 1);
  const auto visible = [&](std::int32_t position) {
    return position < ref.config.sinks || position >= oldest;
  };
  Tokens tokens;
  std::copy_if(held.begin(), held.end(), std::back_inserter(tokens.positions), visible);
  tokens.keys.reserve(tokens.positions.size() * ref.config.format.keys.dim);
  tokens.values.reserve(tokens.positions.size() * ref.config.format.values.dim);
  for (const Decoded side : {Decoded::kKeys, Decoded::kValues}) {
    std::vector<float>& rows = side == Decoded::kKeys ? tokens.keys : tokens.values;
    for_each_token(ref, lane, side, [&](std::span<const float> row, std::size_t index) {
      if (visible(held[index])) rows.insert(rows.end(), row.begin(), row.end());
    });
  }
  return tokens;
}

void check_held(const LayerRef& ref, std::int64_t start, std::int64_t tokens) {
  if (start < 0 || tokens > ref.layer.length - start) {
    refuse("cannot read ", tokens, " tokens from position ", start, ", as the layer has seen ",
           ref.layer.length, "; pass a range within those");
  }
  for (int head = 0; head < ref.config.heads; ++head) {
    const std::int64_t held =
        count_held(ref.config.format, ref.layer.lanes[head], {start, start + tokens});
    if (held != tokens) {
      refuse("head ", head, " holds only ", held, " of the ", tokens, " positions from ", start,
             " on; use read, which returns what a head holds");
    }
  }
}

void read_side(const LayerRef& ref, Side side, std::int64_t start, const MutableTensor& out) {
  const std::int64_t stop = start + out.shape[0];
  if (start == stop) return;
  // A task takes the positions of a few of the first head's pages in every head, so that it fills
  // whole rows of `out` while they are in the cache.
  const Lane& guide = ref.layer.lanes.front();
  const std::size_t first_page = page_reaching(guide, start);
  const std::size_t end_page = pages_before(guide, stop);
  const auto start_of = [&](std::size_t task) -> std::int64_t {
    const std::size_t page = first_page + task * kPagesPerTask;
    if (task == 0) return start;
    return page < end_page ? guide.pages[page].first : stop;
  };
  const auto read_pages = [&](std::size_t task) {
    for (int head = 0; head < ref.config.heads; ++head) {
      const auto copy = [&](const PageView& page, int begin, int end) {
        copy_slots(ref, page, side, begin, end,
                   slice_of(out, page.position(begin) - start, end - begin), head);
      };
      for_each_slot_range(ref.config.format, ref.layer.lanes[head],
                          {start_of(task), start_of(task + 1)}, copy);
    }
  };
  ref.runtime.executor.run_if(
      out.shape[0] * out.shape[1] * out.shape[2] >= kValuesWorthReadingOnThreads,
      ceil_div(end_page - first_page, kPagesPerTask), read_pages);
}

}  // namespace tightkv::detail
