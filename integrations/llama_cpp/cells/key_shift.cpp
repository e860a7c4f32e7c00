#include "cells/key_shift.h"

#include <cmath>
#include <vector>

#include "cache/splice.h"
#include "formats/dtype.h"

namespace tightkv::llama {
namespace {

/// Positions [start, stop) of a strand, which all move as far.
struct Move {
  std::int64_t start;
  std::int64_t stop;
  std::int32_t by;
};

std::vector<Move> moves_of(const Strand& strand, const CellTable& cells,
                           std::span<const std::int32_t> by_cell) {
  std::vector<Move> moves;
  for (const Entry& entry : strand.entries) {
    if (!entry.live(cells)) continue;
    if (moves.empty() || moves.back().by != by_cell[entry.cell]) {
      moves.push_back({entry.position, 0, by_cell[entry.cell]});
    }
    moves.back().stop = entry.position + 1;
  }
  std::erase_if(moves, [](const Move& move) { return move.by == 0; });
  return moves;
}

void turn_row(std::uint16_t* row, const LayerShape& shape, const Rope& rope, std::int32_t by) {
  const std::size_t pairs = rope.inv_freq.size();
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    const double cosine = std::cos(by * rope.inv_freq[pair]);
    const double sine = std::sin(by * rope.inv_freq[pair]);
    for (std::ptrdiff_t head = 0; head < shape.heads; ++head) {
      std::uint16_t* first = row + head * shape.key_dim + (rope.interleaved ? 2 * pair : pair);
      std::uint16_t* second = first + (rope.interleaved ? 1 : pairs);
      const double x = detail::from_float16(*first);
      const double y = detail::from_float16(*second);
      *first = detail::to_float16(static_cast<float>(x * cosine - y * sine));
      *second = detail::to_float16(static_cast<float>(x * sine + y * cosine));
    }
  }
}

}  // namespace

bool KeyShift::fits(const LayerPools& pools) const {
  try {
    for (const auto& [layer, rope] : layers) detail::set_rope(pools.cache(layer), 0, rope);
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

void KeyShift::apply(Strands& strands, const CellTable& cells, const LayerPools& pools) const {
  for (Strand& strand : strands) {
    for (const Move& move : moves_of(strand, cells, positions)) {
      for (const LayerRope& one : layers) {
        Sequence& own = strand.sequence(one.layer);
        own = detail::with_keys_moved(own, std::array{detail::MovedLayer{0}},
                                      std::array{detail::KeyMove{move.start, move.stop, move.by}});
      }
    }
  }
  for (Cell cell = 0; cell < cells.size(); ++cell) {
    if (!cells.staged(cell) || positions[cell] == 0) continue;
    for (const auto& [layer, rope] : layers) {
      turn_row(reinterpret_cast<std::uint16_t*>(cells.row({layer, kKeys}, cell)),
               pools.shape(layer), rope, positions[cell]);
    }
  }
}

}  // namespace tightkv::llama
