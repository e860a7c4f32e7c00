#include "cache/eviction.h"

#include <cmath>

#include "common/errors.h"
#include "eviction/select.h"
#include "eviction/summarize.h"
#include "lanes/filing.h"
#include "lanes/pack.h"
#include "lanes/read.h"
#include "system/process.h"

namespace tightkv::detail {
namespace {

/// Of all lanes together. Ranking so many takes megabytes of tables, which `malloc` would keep.
constexpr std::int64_t kManyTokens = 1 << 16;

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

/// Sinks, recent tokens and protected positions count toward a quota, and stay.
ScoredLane with_scores(const SequenceState& sequence, const LayerRef& ref, const Lane& lane,
                       std::span<const float> scores) {
  const std::vector<std::int64_t>& spared = sequence.protected_positions;
  ScoredLane scored{positions_of(ref.config, lane), scores, {}, summary_count(lane)};
  scored.keep.reserve(scored.positions.size());
  for (const std::int64_t position : scored.positions) {
    const bool stays = position < ref.config.sinks ||
                       position >= ref.layer.length - ref.config.recent ||
                       std::binary_search(spared.begin(), spared.end(), position);
    scored.keep.push_back(stays ? 1 : 0);
  }
  return scored;
}

/// Summaries take no more bytes than the lane gives up for them.
void thin_lane(const LayerRef& ref, Lane& lane, const ScoredLane& scored) {
  const std::ptrdiff_t evicted = std::count(scored.keep.begin(), scored.keep.end(), 0);
  if (evicted == 0 && scored.summaries <= scored.reserved) return;
  lane.forget_recent_calls(ref.runtime.pool);
  bring_back(ref, lane, {0, lane.pages.size()});
  Packing packing(ref, lane, scored.keep);
  const LaneFormat& format = ref.config.format;
  const std::size_t room = packing.bytes_freed() + summary_bytes(format, scored.summaries);
  auto most = static_cast<int>(
      std::min<std::ptrdiff_t>(scored.reserved, scored.summaries + evicted / kTokensPerSummary));
  while (summary_bytes(format, most) > room) --most;
  write_summaries(ref, lane, summarize(ref, lane, scored.keep, most));
  packing.install();
}

void evict_to(Transaction& transaction, SequenceState& sequence, Quota quota, const Scores* given,
              std::optional<Share> share) {
  CacheState& cache = *sequence.cache;
  const ActivePolicy& policy = cache.policy.for_sequence(sequence.layers);
  for (const Layer& layer : sequence.layers)
    quota.summaries = std::max(quota.summaries, policy.summaries(layer));
  Scores own(sequence.layers.size());
  std::vector<ScoredLane> scored;
  std::vector<std::pair<int, int>> places;  // The layer and head of each.
  for (int layer = 0; layer < std::ssize(own); ++layer) {
    const LayerRef ref = sequence.layer(layer);
    if (ref.config.window != 0) continue;
    if (given == nullptr) own[layer] = policy.score(ref);
    const LayerScores& scores = (given != nullptr ? *given : own)[layer];
    for (int head = 0; head < ref.config.heads; ++head) {
      scored.push_back(with_scores(sequence, ref, ref.layer.lanes[head], scores[head]));
      places.emplace_back(layer, head);
      transaction.edit(ref.layer.lanes[head], 0);
    }
  }
  std::vector<std::span<ScoredLane>> by_layer;
  for (std::size_t first = 0; first < scored.size(); first += by_layer.back().size()) {
    by_layer.emplace_back(&scored[first], cache.layers[places[first].first].heads);
  }
  // Nothing says that the caller's own scores can be compared between heads.
  const bool unranked = given != nullptr && !cache.options.policy;
  select_tokens(by_layer, quota, share.value_or(unranked ? Share::kHead : policy.share()));
  cache.runtime.executor.run(scored.size(), [&](std::size_t i) {
    const LayerRef ref = sequence.layer(places[i].first);
    thin_lane(ref, ref.layer.lanes[places[i].second], scored[i]);
  });
}

}  // namespace

void evict_fraction(SequenceState& sequence, double keep, const Scores* scores,
                    std::optional<Share> share) {
  if (std::isnan(keep) || keep <= 0 || keep > 1) {
    refuse("keep is ", keep, "; pass the fraction of tokens to keep, above 0 and at most 1");
  }
  if (scores != nullptr) check_scores(sequence, *scores);
  std::int64_t held = 0;
  for (const Layer& layer : sequence.layers) {
    for (const Lane& lane : layer.lanes) held += lane.held;
  }
  Pool& pool = sequence.cache->runtime.pool;
  Transaction transaction(pool);
  evict_to(transaction, sequence, {.fraction = keep}, scores, share);
  transaction.commit();
  pool.trim();
  if (held >= kManyTokens) system::trim_malloc();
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
    for (const Lane& lane : layers[i].lanes) held += lane.held + summary_count(lane);
    heads += std::ssize(layers[i].lanes);
  }
  // Packing rewrites whole lanes, so it waits until there is a worthwhile amount to free.
  const std::int64_t slack = std::max<std::int64_t>(*budget / 8, kPageTokens);
  if (held <= (*budget + slack) * heads) return;
  evict_to(transaction, sequence, {.per_head = budget}, nullptr, std::nullopt);
}

void retain_positions(SequenceState& sequence, int layer, int head,
                      std::span<const std::int64_t> positions) {
  Lane& lane = sequence.lane(layer, head);
  const LayerRef ref = sequence.layer(layer);
  if (positions.empty()) {
    refuse("positions is empty, but a head must keep a token; to drop them all, truncate to 0");
  }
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
  Transaction transaction(ref.runtime.pool);
  transaction.edit(lane, 0);
  lane.forget_recent_calls(ref.runtime.pool);
  Packing(ref, lane, keep).install();
  write_summaries(ref, lane, {});
  transaction.commit();
  ref.runtime.pool.trim();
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
