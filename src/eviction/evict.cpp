#include "eviction/evict.h"

#include "common/errors.h"
#include "lanes/pack.h"
#include "lanes/read.h"

namespace tightkv::detail {
namespace {

ScoredLane with_scores(const LayerRef& ref, const Lane& lane, std::span<const float> scores,
                       std::span<const std::int64_t> protected_positions) {
  ScoredLane scored{positions_of(ref.config, lane), scores, {}};
  scored.keep.reserve(scored.positions.size());
  for (const std::int64_t position : scored.positions) {
    const bool stays =
        position < ref.config.sinks || position >= ref.layer.length - ref.config.recent ||
        std::binary_search(protected_positions.begin(), protected_positions.end(), position);
    scored.keep.push_back(stays ? 1 : 0);
  }
  return scored;
}

}  // namespace

void evict_layers(Transaction& transaction, std::span<const ScoredLayer> layers, const Quota& quota,
                  Share share, std::span<const std::int64_t> protected_positions) {
  if (layers.empty()) return;
  std::vector<ScoredLane> scored;
  std::vector<std::pair<const LayerRef*, Lane*>> lanes;
  for (const auto& [ref, scores] : layers) {
    for (int head = 0; head < ref.config.heads; ++head) {
      Lane& lane = ref.layer.lanes[head];
      scored.push_back(with_scores(ref, lane, (*scores)[head], protected_positions));
      lanes.emplace_back(&ref, &lane);
      transaction.edit(lane, 0);
    }
  }
  std::vector<std::span<ScoredLane>> by_layer;
  ScoredLane* next = scored.data();
  for (const ScoredLayer& layer : layers) {
    by_layer.emplace_back(next, layer.ref.config.heads);
    next += layer.ref.config.heads;
  }
  select_tokens(by_layer, quota, share);
  layers.front().ref.runtime.executor.run(lanes.size(), [&](std::size_t i) {
    keep_tokens(*lanes[i].first, *lanes[i].second, scored[i].keep);
  });
}

void retain_positions(Transaction& transaction, const LayerRef& ref, int head,
                      std::span<const std::int64_t> positions) {
  if (positions.empty()) {
    refuse("positions is empty, but a head must keep a token; to drop them all, truncate to 0");
  }
  Lane& lane = ref.layer.lanes[head];
  const std::vector<std::int32_t> held = positions_of(ref.config, lane);
  std::vector<std::uint8_t> keep(held.size());
  for (const std::int64_t position : positions) {
    const auto found = std::lower_bound(held.begin(), held.end(), position);
    if (found == held.end() || *found != position) {
      refuse("position ", position, " is not among the ", held.size(), " that head ", head,
             " holds; choose from the positions that read returns");
    }
    keep[found - held.begin()] = 1;
  }
  transaction.edit(lane, 0);
  keep_tokens(ref, lane, keep);
}

}  // namespace tightkv::detail
