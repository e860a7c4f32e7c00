#include "cache/edits.h"

#include "cache/eviction.h"
#include "cache/one_layer.h"
#include "common/errors.h"
#include "lanes/cut.h"
#include "lanes/filing.h"
#include "lanes/repack.h"
#include "lanes/seal.h"

namespace tightkv::detail {
namespace {

void check_within(std::string_view verb, const PositionRange& range, std::int64_t length) {
  if (range.start < 0 || range.start > range.stop || range.stop > length) {
    refuse("cannot ", verb, " from start ", range.start, " to stop ", range.stop,
           " in a sequence of length ", length, "; pass 0 <= start <= stop <= ", length);
  }
}

void check_rope_known(std::string_view action, const LayerRef& ref, int layer) {
  if (ref.config.rope) return;
  refuse(action, " moves keys by the model's RoPE, but layer ", layer, " has no rope; ",
         "make the cache with rope, which is Rope.none() for a layer without RoPE");
}

/// A layer that is behind the others loses as much of the range as it has seen.
void remove_in(Transaction& transaction, SequenceState& sequence, int layer, PositionRange range,
               bool closing) {
  const LayerRef ref = sequence.layer(layer);
  if (closing) check_rope_known("close_gap", ref, layer);
  range.stop = std::min(range.stop, ref.layer.length);
  if (range.size() <= 0) return;
  cut_range(transaction, ref, range);
  if (!closing) return;
  close_gap(transaction, ref, range);
  sequence.cache->policy.close_gap(ref, range);
}

/// Packs the short pages that hold or border on `range`, unless memory is too short even for that.
void pack_near(const LayerRef& ref, const PositionRange& range) try {
  Transaction transaction(ref.runtime.pool);
  for (Lane& lane : ref.layer.lanes) {
    repack(transaction, ref, lane,
           {page_reaching(lane, range.start), pages_before(lane, range.stop)});
  }
  transaction.commit();
} catch (const std::exception&) {
  // The pages are right as they are, and the next edit beside them packs them.
}

}  // namespace

void settle_layer(const LayerRef& ref) {
  {
    Transaction transaction(ref.runtime.pool);
    seal_stragglers(transaction, ref);
    transaction.commit();
  }
  pack_near(ref, {0, ref.layer.length});
  Transaction transaction(ref.runtime.pool);
  file_cold_pages(&transaction, ref);
  transaction.commit();
}

void truncate_layers(SequenceState& sequence, std::int64_t length) {
  Pool& pool = sequence.cache->runtime.pool;
  Transaction transaction(pool);
  for (int i = 0; i < std::ssize(sequence.layers); ++i) {
    const LayerRef ref = sequence.layer(i);
    if (ref.layer.length <= length) continue;
    if (length > ref.config.sinks && !window_intact(ref, length - 1)) {
      refuse("cannot go back to length ", length, ", because the window of layer ", i,
             " has freed tokens that it needs; go back to ", ref.layer.horizon + ref.config.window,
             " at the least, or fork before going on");
    }
    cut_tail(transaction, ref, length);
    sequence.cache->policy.truncate(ref);
  }
  enforce_budget(transaction, sequence);
  transaction.commit();
  pool.trim();
}

void remove_range(SequenceState& sequence, const PositionRange& range, bool closing) {
  check_within("remove", range, sequence.length());
  Pool& pool = sequence.cache->runtime.pool;
  {
    Transaction transaction(pool);
    for (int layer = 0; layer < std::ssize(sequence.layers); ++layer) {
      remove_in(transaction, sequence, layer, range, closing);
    }
    transaction.commit();
  }
  for (int layer = 0; range.size() != 0 && layer < std::ssize(sequence.layers); ++layer) {
    pack_near(sequence.layer(layer), {range.start, range.start + 1});
  }
  if (closing) {
    std::vector<std::int64_t>& positions = sequence.protected_positions;
    std::erase_if(positions, [&](std::int64_t at) { return at >= range.start && at < range.stop; });
    for (std::int64_t& position : positions) position = range.closed(position);
  }
  pool.trim();
}

void remove_from_layer(Sequence& sequence, int layer, std::int64_t start, std::int64_t stop,
                       bool closing) {
  const LockedSequence self(sequence);
  const LayerRef ref = self->layer(layer);
  check_within("remove", {start, stop}, ref.layer.length);
  {
    Transaction transaction(ref.runtime.pool);
    remove_in(transaction, *self, layer, {start, stop}, closing);
    transaction.commit();
  }
  if (start != stop) pack_near(ref, {start, start + 1});
  ref.runtime.pool.trim();
}

}  // namespace tightkv::detail
