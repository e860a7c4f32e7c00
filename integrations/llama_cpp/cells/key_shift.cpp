#include "cells/key_shift.h"

#include <algorithm>
#include <cmath>

#include "cache/splice.h"

namespace tightkv::llama {
namespace {

std::vector<detail::KeyMove> moves_of(const Strand& strand, const CellTable& cells,
                                      std::span<const std::int32_t> by_cell) {
  std::vector<detail::KeyMove> moves;
  for (std::int32_t index = 0; index < strand.size(); ++index) {
    const Entry& entry = strand.entries[index];
    if (!cells.live(entry)) continue;
    if (moves.empty() || moves.back().by != by_cell[entry.cell])
      moves.push_back({index, 0, by_cell[entry.cell]});
    moves.back().stop = index + 1;
  }
  std::erase_if(moves, [](const detail::KeyMove& move) { return move.by == 0; });
  return moves;
}

/// Each is measured from float32 sines, of two different nodes.
bool nearly_same(const Rope& a, const Rope& b) {
  return a.interleaved == b.interleaved &&
         std::equal(a.inv_freq.begin(), a.inv_freq.end(), b.inv_freq.begin(), b.inv_freq.end(),
                    [](double x, double y) { return std::abs(x - y) <= 1e-6 * std::abs(x); });
}

bool adopt_rope(const LayerShift& shift, const Cache& cache, const Strands& strands) {
  const std::optional<Rope>& known = cache.options().layers[shift.layer].rope;
  if (known && nearly_same(*known, shift.rope)) return true;
  const auto has_moved = [&](const Strand& strand) {
    return detail::keys_have_moved(strand.sequence, shift.layer);
  };
  if (std::any_of(strands.begin(), strands.end(), has_moved)) return false;
  detail::set_rope(cache, shift.layer, shift.rope);
  return true;
}

}  // namespace

std::optional<KeyShift> KeyShift::prepare(std::span<const LayerShift> layers,
                                          std::span<const std::int32_t> by_cell, const Cache& cache,
                                          Strands& strands, const CellTable& cells) {
  std::vector<detail::MovedLayer> moved_layers;
  bool stretches = false;
  for (const LayerShift& layer : layers) {
    if (!adopt_rope(layer, cache, strands)) return std::nullopt;
    moved_layers.push_back({layer.layer, layer.stretch});
    stretches = stretches || layer.stretch != 1;
  }
  KeyShift shift;
  for (Strand& strand : strands) {
    const std::vector<detail::KeyMove> moves = moves_of(strand, cells, by_cell);
    if (moves.empty() && !stretches) continue;
    shift.moved_.emplace_back(&strand,
                              detail::with_keys_moved(strand.sequence, moved_layers, moves));
  }
  return shift;
}

void KeyShift::commit() noexcept {
  for (auto& [strand, sequence] : moved_) strand->sequence = std::move(sequence);
  moved_.clear();
}

}  // namespace tightkv::llama
