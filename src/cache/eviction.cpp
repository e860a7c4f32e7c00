#include "cache/eviction.h"

#include <cmath>

#include "common/errors.h"
#include "eviction/evict.h"

namespace tightkv::detail {
namespace {

void check_scores(const SequenceState& sequence, const Scores& scores) {
  if (scores.size() != sequence.layers.size()) {
    refuse("scores has ", scores.size(), " layers, but the cache has ", sequence.layers.size(),
           "; pass scores[layer][head][token]");
  }
  for (std::size_t layer = 0; layer < scores.size(); ++layer) {
    if (sequence.cache->layers[layer].window != 0) continue;
    const std::vector<Lane>& lanes = sequence.layers[layer].lanes;
    if (scores[layer].size() != lanes.size()) {
      refuse("scores[", layer, "] has ", scores[layer].size(), " heads, but the layer has ",
             lanes.size(), " KV heads; pass scores[layer][head][token]");
    }
    for (std::size_t head = 0; head < lanes.size(); ++head) {
      const std::vector<float>& lane = scores[layer][head];
      if (std::ssize(lane) != lanes[head].held) {
        refuse("scores[", layer, "][", head, "] has ", lane.size(), " values, but the head holds ",
               lanes[head].held, " tokens; pass one for each position that read returns");
      }
      const auto bad =
          std::find_if(lane.begin(), lane.end(), [](float x) { return std::isnan(x); });
      if (bad != lane.end()) {
        refuse("scores[", layer, "][", head, "][", bad - lane.begin(),
               "] is NaN, which has no rank; pass a number");
      }
    }
  }
}

void evict_to(Transaction& transaction, SequenceState& sequence, const Quota& quota,
              const Scores* given, std::optional<Share> share) {
  const ActivePolicy& policy = sequence.cache->policy;
  Scores own(sequence.layers.size());
  std::vector<ScoredLayer> layers;
  for (int i = 0; i < std::ssize(own); ++i) {
    const LayerRef ref = sequence.layer(i);
    if (ref.config.window != 0) continue;
    if (given == nullptr) own[i] = policy.score(ref);
    layers.push_back({ref, given != nullptr ? &(*given)[i] : &own[i]});
  }
  evict_layers(transaction, layers, quota, share.value_or(policy.share()),
               sequence.protected_positions);
}

}  // namespace

void evict_fraction(SequenceState& sequence, double keep, const Scores* scores,
                    std::optional<Share> share) {
  if (std::isnan(keep) || keep <= 0 || keep > 1) {
    refuse("keep is ", keep, "; pass the fraction of tokens to keep, above 0 and at most 1");
  }
  if (scores != nullptr) check_scores(sequence, *scores);
  Pool& pool = sequence.cache->runtime.pool;
  Transaction transaction(pool);
  evict_to(transaction, sequence, {.fraction = keep}, scores, share);
  transaction.commit();
  pool.trim();
}

void enforce_budget(Transaction& transaction, SequenceState& sequence) {
  const auto budget = sequence.cache->options.budget;
  if (!budget) return;
  const std::vector<Layer>& layers = sequence.layers;
  const auto differs = [&](const Layer& layer) { return layer.length != layers.front().length; };
  if (std::any_of(layers.rbegin(), layers.rend(), differs)) return;
  std::int64_t held = 0;
  std::int64_t heads = 0;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if (sequence.cache->layers[i].window != 0) continue;
    for (const Lane& lane : layers[i].lanes) held += lane.held;
    heads += std::ssize(layers[i].lanes);
  }
  // Packing rewrites whole lanes, so it waits until there is a worthwhile amount to free.
  const std::int64_t slack = std::max<std::int64_t>(*budget / 8, kPageTokens);
  if (held <= (*budget + slack) * heads) return;
  evict_to(transaction, sequence, {.per_head = budget}, nullptr, std::nullopt);
}

std::vector<std::int64_t> checked_protected(const CacheState& cache,
                                            std::span<const std::int64_t> positions) {
  std::vector<std::int64_t> sorted(positions.begin(), positions.end());
  std::sort(sorted.begin(), sorted.end());
  sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
  if (!sorted.empty() && (sorted.front() < 0 || sorted.back() >= kMaxLength)) {
    refuse("positions holds ", sorted.front() < 0 ? sorted.front() : sorted.back(), "; use 0 to ",
           kMaxLength - 1);
  }
  const auto budget = cache.options.budget;
  for (const LayerConfig& config : cache.layers) {
    const std::int64_t fixed =
        config.sinks + config.recent +
        (sorted.end() - std::lower_bound(sorted.begin(), sorted.end(), config.sinks));
    if (budget && config.window == 0 && fixed > *budget) {
      refuse("with ", sorted.size(), " protected positions, ", fixed,
             " tokens would always stay, but budget is ", *budget,
             "; protect fewer, or raise budget");
    }
  }
  return sorted;
}

}  // namespace tightkv::detail
