#include "storage/contents.h"

#include <utility>

#include "common/errors.h"

namespace tightkv::detail {
namespace {

[[noreturn]] void refuse_growth(std::size_t before, std::size_t after, std::size_t limit) {
  throw CacheFull(message("these pages would take the cache from ", before, " to ", after,
                          " bytes, but max_bytes is ", limit,
                          "; close or evict a sequence, or raise max_bytes"));
}

/// Visits a block once for a run of pages that share it.
template <class Visit>
void for_each_distinct_block(const std::vector<Layer>& layers, const Visit& visit) {
  const std::byte* previous = nullptr;
  for_each_block(layers, [&](std::byte* data) {
    if (std::exchange(previous, data) != data) visit(data);
  });
}

}  // namespace

PendingContents::PendingContents(CacheState& cache)
    : Contents{cache.empty_layers(), {}}, pool_(cache.runtime.pool) {}

PendingContents::~PendingContents() {
  for_each_distinct_block(layers, [&](std::byte* data) { pool_.retire(data); });
}

OwnedContents::OwnedContents(std::shared_ptr<CacheState> cache, PendingContents pending)
    : cache_(std::move(cache)) {
  Pool& pool = cache_->runtime.pool;
  Pool::Ledger ledger(pool);
  const std::size_t before = ledger.bytes();
  for_each_block(pending.layers, [&](std::byte* data) { ledger.add_owner(data); });
  for_each_distinct_block(pending.layers,
                          [&](std::byte* data) { bytes_ += sizeof(Block) + Pool::size_of(data); });
  const std::size_t after = ledger.bytes();
  if (const auto limit = pool.max_bytes(); limit && after > *limit) {
    for_each_block(pending.layers, [&](std::byte* data) { ledger.remove_owner(data); });
    refuse_growth(before, after, *limit);
  }
  std::swap<Contents>(contents_, pending);
}

OwnedContents::~OwnedContents() {
  Pool& pool = cache_->runtime.pool;
  {
    Pool::Ledger ledger(pool);
    for_each_block(contents_.layers, [&](std::byte* data) { ledger.release(data); });
  }
  pool.trim();
}

void check_room_for(CacheState& cache, std::size_t bytes) {
  const auto limit = cache.runtime.pool.max_bytes();
  if (!limit) return;
  const std::size_t before = Pool::Ledger(cache.runtime.pool).bytes();
  if (before + bytes > *limit) refuse_growth(before, before + bytes, *limit);
}

Sequence sequence_from(const std::shared_ptr<CacheState>& cache, Contents contents) {
  auto state = std::make_unique<SequenceState>(cache, std::move(contents.layers));
  state->protected_positions = std::move(contents.protected_positions);
  return Access::wrap(std::move(state));
}

}  // namespace tightkv::detail
