// For an engine that keeps its own table of tokens, and says only afterwards how it has rearranged
// them. Pages are shared, not copied, and no token is encoded again. Such a cache has no window and
// no policy, and a snapshot cannot hold its sequences' stretches and precisions.
#pragma once

#include <cstdint>
#include <span>

#include "attention/query_form.h"
#include "tightkv/cache.h"

namespace tightkv::detail {

/// The tokens at positions [start, stop), which every layer holds.
struct Piece {
  const Sequence* sequence;
  std::int64_t start;
  std::int64_t stop;
};

/// A sequence of the pieces' tokens, in order, at positions from 0 on. Their keys stay as they are.
/// It goes on learning from its queries where the sequence of its longest piece left off.
Sequence splice(const Cache& cache, std::span<const Piece> pieces);

/// Gives a sequence the pieces' tokens in place of any from position `start` on, in a time that its
/// length does not affect. If a piece's lanes have learnt from queries, the sequence goes on from
/// there. It changes nothing if it throws.
void extend(Sequence& sequence, std::int64_t start, std::span<const Piece> pieces);

/// Seals and packs what splicing has left open or short, as far as memory allows. It frees more
/// once the pieces' sequences are gone.
void settle(Sequence& sequence) noexcept;

/// The keys at positions [start, stop) are to count as embedded `by` positions later.
struct KeyMove {
  std::int64_t start;
  std::int64_t stop;
  std::int64_t by;
};

/// How the keys of one layer move. Its rope must be known.
struct MovedLayer {
  int layer;
  float stretch = 1;  ///< Multiplies the rotary channels of all its keys, moved or not.
};

/// A fork whose keys have moved in `layers`. The moves are in order, and do not overlap.
Sequence with_keys_moved(const Sequence& sequence, std::span<const MovedLayer> layers,
                         std::span<const KeyMove> moves);

bool keys_have_moved(const Sequence& sequence, int layer);

/// Gives a layer another rope, by which no key has moved yet. No other call may be using the cache.
void set_rope(const Cache& cache, int layer, const Rope& rope);

/// Says how a layer's queries will come. No other call may be using the cache.
void set_query_form(const Cache& cache, int layer, const QueryForm& form);

}  // namespace tightkv::detail
