#include "tightkv/cache.h"

#include <functional>

#include "cache/own_memory.h"
#include "cache/sights.h"
#include "cache/state.h"
#include "cache/steps.h"
#include "common/errors.h"

namespace tightkv {

using detail::Access;
using detail::refuse;
using detail::SequenceState;

namespace {

/// Locks several sequences in order of address, so that two batches never wait for each other.
class BatchLock {
 public:
  BatchLock(std::span<SequenceState* const> states, detail::Scratch& scratch)
      : sorted_(scratch.span<SequenceState*>(states.size())) {
    std::copy(states.begin(), states.end(), sorted_.begin());
    std::sort(sorted_.begin(), sorted_.end(), std::less<>());
    if (std::adjacent_find(sorted_.begin(), sorted_.end()) != sorted_.end()) {
      refuse("a sequence appears twice in one call; pass it once, or fork it");
    }
    detail::check_not_scoring();
    for (SequenceState* state : sorted_) state->mutex.lock();
  }

  ~BatchLock() {
    for (SequenceState* state : sorted_) state->mutex.unlock();
  }

  BatchLock(const BatchLock&) = delete;
  BatchLock& operator=(const BatchLock&) = delete;

 private:
  std::span<SequenceState*> sorted_;
};

}  // namespace

Cache::Cache(const CacheOptions& options) : state_(std::make_shared<detail::CacheState>(options)) {}

Sequence Cache::sequence() const {
  const auto& cache = Access::state(*this);
  return Access::wrap(std::make_unique<SequenceState>(cache, cache->empty_layers()));
}

void Cache::attend(int layer, std::span<Sequence* const> sequences, const Tensor& q,
                   const Tensor& k, const Tensor& v, std::span<const std::int64_t> lengths,
                   const MutableTensor& out, const AttendOptions& options) const {
  detail::append_and_attend_within(*this, layer, sequences, q, k, v, lengths, {}, out, options);
}

void detail::append_and_attend_within(const Cache& owner, int layer,
                                      std::span<Sequence* const> sequences, const Tensor& q,
                                      const Tensor& k, const Tensor& v,
                                      std::span<const std::int64_t> lengths,
                                      std::span<const Sight> sights, const MutableTensor& out,
                                      const AttendOptions& options) {
  const auto& cache = Access::state(owner);
  if (lengths.size() != sequences.size()) {
    refuse("there are ", sequences.size(), " sequences but ", lengths.size(),
           " lengths; pass one for each");
  }
  detail::Scratch scratch;
  const std::span<SequenceState*> states = scratch.span<SequenceState*>(sequences.size());
  for (std::size_t i = 0; i < states.size(); ++i) {
    if (sequences[i] == nullptr) refuse("sequence ", i, " is null; pass an open sequence");
    states[i] = &Access::state(*sequences[i]);
    if (states[i]->cache != cache) {
      refuse("sequence ", i, " belongs to another cache; pass sequences of this one");
    }
  }
  const BatchLock lock(states, scratch);
  for (const SequenceState* state : states) state->check_open();
  append_and_attend(*cache, states, lengths, layer, q, {k, v}, out, options,
                    sights.empty() ? nullptr : sights.data());
}

void detail::allow_discarding(const Cache& cache) {
  Access::state(cache)->runtime.pool.allow_discarding();
}

Stats Cache::stats() const {
  detail::CacheState& cache = *Access::state(*this);
  const detail::Pool::Ledger ledger(cache.runtime.pool);
  return {ledger.bytes(), ledger.reserved_bytes(), cache.open_sequences};
}

const CacheOptions& Cache::options() const { return Access::state(*this)->options; }

}  // namespace tightkv
