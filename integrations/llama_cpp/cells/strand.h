#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "cells/cell_table.h"
#include "tightkv/cache.h"

namespace tightkv::llama {

/// A token of a strand. It is live for as long as its cell has its stamp.
struct Entry {
  Cell cell = 0;
  std::int32_t position = 0;  // In the strand's sequences. llama.cpp's own is never seen.
  Stamp stamp = kNoCell;

  static constexpr Stamp kNoCell = ~Stamp{};

  [[nodiscard]] bool live(const CellTable& cells) const { return cells.stamp(cell) == stamp; }
};

/// Cells that were once attended together, and the sequences that hold their tokens.
///
/// The entries are the truth. A sequence may go on past them, after a batch that did not finish,
/// and is cut back when it is next used.
struct Strand {
  int stream = 0;
  std::vector<Entry> entries;                      // In order of position.
  std::vector<std::optional<Sequence>> sequences;  // By layer, each with one layer of its own.

  [[nodiscard]] std::int64_t length() const {
    return entries.empty() ? 0 : entries.back().position + 1;
  }

  /// Of a layer that has held the strand's tokens.
  [[nodiscard]] Sequence& sequence(int layer) { return sequences[layer].value(); }
  [[nodiscard]] const Sequence& sequence(int layer) const { return sequences[layer].value(); }

  [[nodiscard]] Strand fork() const;

  /// Keeps the entries whose flag is set. All or nothing.
  void keep(const std::vector<bool>& flags);

  /// Frees what the sequences hold past the entries.
  void cut_back();
};

/// The one used last comes last.
using Strands = std::list<Strand>;

/// Frees strands whose live cells are all in later ones, and the dead tokens of the others.
void tidy(Strands& strands, const CellTable& cells);

}  // namespace tightkv::llama
