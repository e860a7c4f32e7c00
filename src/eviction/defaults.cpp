#include "eviction/defaults.h"

#include <algorithm>
#include <vector>

#include "lanes/tally_block.h"

namespace tightkv::detail {

Policy default_policy(const CacheOptions& options) {
  return {.name = std::string(kDefaultPolicy), .summaries = options.budget ? kDefaultSummaries : 0};
}

std::int64_t count_unscored(const Lane& lane) {
  std::int64_t count = 0;
  for (std::int64_t i = 0; i < lane.held; ++i) count += is_unscored(lane, i) ? 1 : 0;
  return count;
}

bool mostly_unscored(std::span<const Layer> layers) {
  std::int64_t scored_lead = 0;
  for (const Layer& layer : layers) {
    if (!layer.scored) continue;
    for (const Lane& lane : layer.lanes) scored_lead += lane.held - 2 * count_unscored(lane);
  }
  return scored_lead <= 0;
}

void rank_unscored(const Lane& lane, std::span<const float> by_keys, std::span<float> scores) {
  std::vector<std::size_t> unscored;
  std::vector<float> others;
  for (std::int64_t i = 0; i < lane.held; ++i) {
    is_unscored(lane, i) ? unscored.push_back(i) : others.push_back(scores[i]);
  }
  if (others.empty()) others.push_back(1);  // The most that any token gets.
  std::sort(others.begin(), others.end());
  std::stable_sort(unscored.begin(), unscored.end(),
                   [&](std::size_t a, std::size_t b) { return by_keys[a] < by_keys[b]; });
  for (std::size_t rank = 0; rank < unscored.size(); ++rank)
    scores[unscored[rank]] = others[(2 * rank + 1) * others.size() / (2 * unscored.size())];
}

}  // namespace tightkv::detail
