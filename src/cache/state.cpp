#include "cache/state.h"

#include "cache/config.h"
#include "common/errors.h"
#include "lanes/filing.h"

namespace tightkv::detail {

CacheState::CacheState(const CacheOptions& given)
    : options(resolve(given)),
      layers(layer_configs(options)),
      policy(options, layers),
      runtime{
          Pool(options.allocator, options.max_bytes, page_file_for(layers, options.page_folder)),
          active_kernels(), Executor(options.threads, options.parallel_for)} {}

const LayerConfig& CacheState::config(int layer) const {
  if (layer < 0 || layer >= std::ssize(layers)) {
    refuse("layer is ", layer, ", but the cache has ", layers.size(), "; use 0 to ",
           layers.size() - 1);
  }
  return layers[layer];
}

std::vector<Layer> CacheState::empty_layers() const {
  std::vector<Layer> empty(layers.size());
  for (std::size_t i = 0; i < empty.size(); ++i) {
    empty[i].lanes.resize(layers[i].heads);
    empty[i].scored = layers[i].scored;
  }
  return empty;
}

SequenceState::SequenceState(std::shared_ptr<CacheState> owner, std::vector<Layer> contents)
    : cache(std::move(owner)), layers(std::move(contents)) {
  Pool::Ledger ledger(cache->runtime.pool);
  for_each_block(layers, [&](std::byte* data) { ledger.add_owner(data); });
  ++cache->open_sequences;
}

void SequenceState::close() noexcept {
  if (layers.empty()) return;
  {
    Pool::Ledger ledger(cache->runtime.pool);
    for_each_block(layers, [&](std::byte* data) { ledger.release(data); });
  }
  layers = std::vector<Layer>();
  --cache->open_sequences;
  cache->runtime.pool.trim();
}

void SequenceState::check_open() const {
  if (layers.empty()) refuse("the sequence is closed; make a new one with the cache's sequence()");
}

std::int64_t SequenceState::length() const {
  std::int64_t longest = 0;
  for (const Layer& each : layers) longest = std::max(longest, each.length);
  return longest;
}

LayerRef SequenceState::layer(int index) {
  const LayerConfig& config = cache->config(index);
  return {cache->runtime, config, layers[index]};
}

Lane& SequenceState::lane(int layer_index, int head) {
  const int heads = cache->config(layer_index).heads;
  if (head < 0 || head >= heads) {
    refuse("head is ", head, ", but layer ", layer_index, " has ", heads, " KV heads; use 0 to ",
           heads - 1);
  }
  return layers[layer_index].lanes[head];
}

SequenceState& Access::state(const Sequence& sequence) {
  if (!sequence.state_) refuse("the sequence has been moved from; use the one it was moved to");
  return *sequence.state_;
}

const std::shared_ptr<CacheState>& Access::state(const Cache& cache) {
  if (!cache.state_) refuse("the cache has been moved from; use the one it was moved to");
  return cache.state_;
}

}  // namespace tightkv::detail
