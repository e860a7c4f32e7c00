#include "cache/splice.h"

#include "cache/config.h"
#include "cache/edits.h"
#include "cache/state.h"
#include "common/errors.h"
#include "lanes/cut.h"

namespace tightkv::detail {
namespace {

/// Adds an entry to the end of a lane, as part of the last one if it was cut from it.
void push_entry(const LayerConfig& config, Lane& lane, const Page& entry) {
  lane.held += entry.count;
  if (!lane.pages.empty() && entry.first != config.sinks) {
    Page& last = lane.pages.back();
    if (last.data == entry.data && last.stop() == entry.start && last.last + 1 == entry.first &&
        last.turn == entry.turn && last.stretch == entry.stretch && last.shift == entry.shift &&
        last.gaps == 0 && entry.gaps == 0) {
      last.count += entry.count;
      last.last = entry.last;
      return;
    }
  }
  lane.pages.push_back(entry);
}

/// Adds the tokens of `range` to the end of `to`, `offset` positions and `turn` keys later.
void push_range(const LayerConfig& config, const Lane& from, const PositionRange& range,
                std::int64_t offset, std::int64_t turn, Lane& to) {
  const auto push = [&](const PageView& page, int begin, int end) {
    Page entry = page.slots(begin, end);
    if (std::abs(entry.turn + turn) > kMaxLength) {
      refuse("moving keys by ", turn, " positions, after ", entry.turn,
             " so far, passes the limit of ", kMaxLength, " for a sequence; start a new one");
    }
    entry.first = static_cast<std::int32_t>(entry.first + offset);
    entry.last = static_cast<std::int32_t>(entry.last + offset);
    if (entry.listed) entry.shift = static_cast<std::int32_t>(entry.shift + offset);
    entry.turn = static_cast<std::int32_t>(entry.turn + turn);
    push_entry(config, to, entry);
  };
  // Tokens that land among the sinks share a page with no others.
  const std::int64_t middle = std::clamp(config.sinks - offset, range.start, range.stop);
  for_each_slot_range(config.format, from, {range.start, middle}, push);
  for_each_slot_range(config.format, from, {middle, range.stop}, push);
}

void check_range_within(const Layer& layer, const PositionRange& range) {
  if (range.start < 0 || range.start > range.stop || range.stop > layer.length) {
    refuse("cannot take the tokens from ", range.start, " to ", range.stop,
           " of a layer of length ", layer.length, "; pass 0 <= start <= stop <= ", layer.length);
  }
}

}  // namespace

Sequence splice(const Cache& cache, std::span<const Piece> pieces) {
  const std::shared_ptr<CacheState>& owner = Access::state(cache);
  std::vector<Layer> layers = owner->empty_layers();
  const auto shorter = [](const Piece& a, const Piece& b) {
    return a.stop - a.start < b.stop - b.start;
  };
  const auto longest = std::max_element(pieces.begin(), pieces.end(), shorter);
  for (std::size_t index = 0; index < layers.size(); ++index) {
    Layer& layer = layers[index];
    layer.edited = true;
    for (const Piece& piece : pieces) {
      const SequenceState& state = Access::state(*piece.sequence);
      state.check_open();
      const Layer& source = state.layers[index];
      check_range_within(source, {piece.start, piece.stop});
      for (std::size_t head = 0; head < layer.lanes.size(); ++head) {
        push_range(owner->layers[index], source.lanes[head], {piece.start, piece.stop},
                   layer.length - piece.start, 0, layer.lanes[head]);
        // These take as much room as 20 tokens, and what a short piece lacks is soon learnt again.
        if (&piece == &*longest && piece.stop - piece.start >= kPageTokens) {
          layer.lanes[head].learn_from(source.lanes[head]);
        }
      }
      layer.length += piece.stop - piece.start;
    }
  }
  return Access::wrap(std::make_unique<SequenceState>(owner, std::move(layers)));
}

void extend(Sequence& sequence, std::int64_t start, std::span<const Piece> pieces) {
  const LockedSequence self(sequence);
  Transaction transaction(self->cache->runtime.pool);
  for (int index = 0; index < std::ssize(self->layers); ++index) {
    const LayerRef ref = self->layer(index);
    if (start < ref.layer.length) cut_tail(transaction, ref, start);
    transaction.edit(ref.layer);
    ref.layer.edited = true;
    for (Lane& lane : ref.layer.lanes)
      transaction.edit(lane, std::max<std::size_t>(lane.pages.size(), 1) - 1);
    for (const Piece& piece : pieces) {
      const Layer& source = Access::state(*piece.sequence).layers[index];
      check_range_within(source, {piece.start, piece.stop});
      for (int head = 0; head < ref.config.heads; ++head) {
        const Lane& from = source.lanes[head];
        Lane& to = ref.layer.lanes[head];
        push_range(ref.config, from, {piece.start, piece.stop}, ref.layer.length - piece.start, 0,
                   to);
        if (from.attachments[kBalance] != nullptr) to.learn_from(from);
      }
      ref.layer.length += piece.stop - piece.start;
    }
  }
  transaction.commit();
}

void settle(Sequence& sequence) noexcept try {
  const LockedSequence self(sequence);
  for (int layer = 0; layer < std::ssize(self->layers); ++layer) settle_layer(self->layer(layer));
  self->cache->runtime.pool.trim();
} catch (const std::exception&) {
  // The tokens are right as they are.
}

Sequence with_keys_moved(const Sequence& sequence, std::span<const MovedLayer> layers,
                         std::span<const KeyMove> moves) {
  const LockedSequence self(sequence);
  std::vector<Layer> moved = self->layers;
  for (const auto& [index, stretch] : layers) {
    const LayerRef ref = self->layer(index);
    if (!ref.config.rope)
      refuse("layer ", index, " has no rope to move keys by; make the cache with rope");
    if (ref.config.rotary() == nullptr) continue;
    moved[index].edited = true;
    for (int head = 0; head < ref.config.heads; ++head) {
      const Lane& from = ref.layer.lanes[head];
      Lane& to = moved[index].lanes[head];
      to.pages.clear();
      to.held = 0;
      to.attachments[kWorkingSet] = nullptr;
      std::int64_t done = 0;
      for (const KeyMove& move : moves) {
        check_range_within(ref.layer, {move.start, move.stop});
        push_range(ref.config, from, {done, move.start}, 0, 0, to);
        push_range(ref.config, from, {move.start, move.stop}, 0, move.by, to);
        done = move.stop;
      }
      push_range(ref.config, from, {done, ref.layer.length}, 0, 0, to);
      for (Page& page : to.pages) page.stretch *= stretch;
    }
  }
  return Access::wrap(std::make_unique<SequenceState>(self->cache, std::move(moved)));
}

bool keys_have_moved(const Sequence& sequence, int layer) {
  const LockedSequence self(sequence);
  const auto moved = [](const Page& page) { return page.turn != 0 || page.stretch != 1; };
  const std::vector<Lane>& lanes = self->layer(layer).layer.lanes;
  return std::any_of(lanes.begin(), lanes.end(), [&](const Lane& lane) {
    return std::any_of(lane.pages.begin(), lane.pages.end(), moved);
  });
}

void set_query_form(const Cache& cache, int layer, const QueryForm& form) {
  Access::state(cache)->layers[layer].query_form = form;
}

void set_rope(const Cache& cache, int layer, const Rope& rope) {
  CacheState& state = *Access::state(cache);
  check_rope(rope, state.config(layer).format.keys.dim, message(" of layer ", layer));
  Rope copy = rope;
  state.layers[layer].rope = rope;
  state.options.layers[layer].rope = std::move(copy);
}

}  // namespace tightkv::detail
