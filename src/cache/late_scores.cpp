#include "cache/late_scores.h"

#include <cstring>

#include "cache/state.h"
#include "common/errors.h"
#include "lanes/read.h"
#include "lanes/tally_block.h"
#include "paging/transaction.h"

namespace tightkv::detail {
namespace {

void adopt_in_lane(const LayerRef& ref, Lane& lane, const Lane& source) {
  Pool& pool = ref.runtime.pool;
  const std::vector<std::int32_t> positions = positions_of(ref.config, lane);
  Scratch scratch;
  const std::span<float> tally = load_tally(lane, lane.held, scratch);
  for (std::int64_t i = 0; i < lane.held; ++i) {
    if (std::signbit(tally[i]) && positions[i] < source.tallied)
      tally[i] = std::max(-tally[i], tally_entry(source, positions[i]));
  }
  store_tally(pool, lane, tally);
  lane.forget_recent_calls(pool);
  for (const Attachment which : {kPolicyMemory, kQuerySample}) {
    std::byte* theirs = source.attachments[which];
    if (lane.attachments[which] != nullptr || theirs == nullptr) continue;
    Pool::NewBlock block = pool.allocate(Pool::size_of(theirs));
    std::memcpy(block.get(), theirs, Pool::size_of(theirs));
    lane.attach(pool, which, std::move(block));
  }
}

}  // namespace

bool is_scored(const Sequence& sequence) {
  const LockedSequence self(sequence);
  return self->cache->options.policy || std::any_of(self->layers.begin(), self->layers.end(),
                                                    [](const Layer& each) { return each.scored; });
}

void set_scored(Sequence& sequence, bool scored) {
  const LockedSequence self(sequence);
  for (const LayerConfig& config : self->cache->layers)
    self->layers[config.index].scored = self->layers[config.index].sampled =
        scored && config.scored;
}

std::int64_t unscored_length(const Sequence& sequence) {
  const LockedSequence self(sequence);
  std::int64_t length = 0;
  for (const LayerConfig& config : self->cache->layers) {
    if (config.window != 0 || !self->cache->policy.has_tally()) continue;
    for (const Lane& lane : self->layers[config.index].lanes) {
      std::int64_t count = lane.held;
      while (count != 0 && !is_unscored(lane, count - 1)) --count;
      if (count != 0)
        length = std::max<std::int64_t>(length, positions_of(config, lane)[count - 1] + 1);
    }
  }
  return length;
}

void adopt_scores(Sequence& sequence, const Sequence& reading) {
  const Sequence fork = reading.fork();  // No other thread can change it.
  const SequenceState& source = Access::state(fork);
  const LockedSequence self(sequence);
  const auto alike = [](const LayerConfig& a, const LayerConfig& b) {
    return a.heads == b.heads && a.format.queries().dim == b.format.queries().dim &&
           a.format.dtype == b.format.dtype;
  };
  const std::vector<LayerConfig>& own = self->cache->layers;
  const std::vector<LayerConfig>& theirs = source.cache->layers;
  if (!std::equal(own.begin(), own.end(), theirs.begin(), theirs.end(), alike))
    refuse("the scores come from a cache of another shape; read the tokens with the same model");
  Transaction transaction(self->cache->runtime.pool);
  for (const LayerConfig& config : self->cache->layers) {
    if (config.window != 0) continue;
    const LayerRef ref = self->layer(config.index);
    transaction.edit(ref.layer);
    ref.layer.scored = config.scored;
    for (int head = 0; head < config.heads; ++head) {
      Lane& lane = ref.layer.lanes[head];
      transaction.edit(lane, lane.pages.size());
      adopt_in_lane(ref, lane, source.layers[config.index].lanes[head]);
    }
  }
  transaction.commit();
}

}  // namespace tightkv::detail
