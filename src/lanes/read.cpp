#include "lanes/read.h"

#include <bit>

#include "common/errors.h"

namespace tightkv::detail {
namespace {

constexpr std::int64_t kValuesWorthReadingOnThreads = 1 << 16;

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
    const int step = page.listed ? 1 : page.count;
    for (int slot = page.start; slot < page.stop(); slot += step) {
      const std::int64_t position = view.position(slot);
      if (runs.empty() || runs.back().stop != position) runs.push_back({position, position});
      runs.back().stop += step;
    }
  }
  return runs;
}

void decode_turned(const LayerRef& ref, const PageView& page, Side side, float* rows) {
  ref.runtime.kernels.decode(page, side, rows);
  if (side != Side::kKeys || page.turn == 0) return;
  const int width = page.keys.width;
  ref.runtime.kernels.turn(*ref.config.rope, page.turn, rows + std::ptrdiff_t{page.start} * width,
                           page.count, width);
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
  for (const Side side : {Side::kKeys, Side::kValues}) {
    std::vector<float>& rows = side == Side::kKeys ? tokens.keys : tokens.values;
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
  const Kernels& kernels = ref.runtime.kernels;
  const LaneFormat& format = ref.config.format;
  const SideFormat& shape = side == Side::kKeys ? format.keys : format.values;
  const auto limit = std::bit_cast<float>(overflow_of(out.dtype) - 1);
  const bool worth_threads =
      out.shape[0] * out.shape[1] * out.shape[2] >= kValuesWorthReadingOnThreads;
  ref.runtime.executor.run_if(worth_threads, ref.config.heads, [&](std::size_t head) {
    Scratch scratch;
    auto* rows = scratch.take<float>(std::size_t{kPageTokens} * shape.width);
    const auto copy_out = [&](const PageView& page, int begin, int end) {
      decode_turned(ref, page, side, rows);
      for (int slot = begin; slot < end; ++slot) {
        const std::span<float> row(rows + std::ptrdiff_t{slot} * shape.width, shape.dim);
        std::byte* to = row_of(out, page.position(slot) - start, static_cast<std::int64_t>(head));
        const auto store = [&] {
          return kernels.store_row(row.data(), shape.dim, to, out.dtype, out.strides[2]);
        };
        if (store() < overflow_of(out.dtype)) continue;
        for (float& value : row) value = std::clamp(value, -limit, limit);
        store();
      }
    };
    for_each_slot_range(format, ref.layer.lanes[head], {start, start + out.shape[0]}, copy_out);
  });
}

}  // namespace tightkv::detail
