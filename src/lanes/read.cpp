#include "lanes/read.h"

namespace tightkv::detail {

std::vector<std::int32_t> positions_of(const LayerConfig& config, const Lane& lane) {
  std::vector<std::int32_t> positions;
  positions.reserve(lane.held);
  for (const Page& page : lane.pages) {
    const PageView view(config.format, page);
    for (int slot = 0; slot < page.count; ++slot) positions.push_back(view.position(slot));
  }
  return positions;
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

}  // namespace tightkv::detail
