#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cells/batch.h"

namespace tightkv::llama {

/// Gives each run of a batch a strand of its own that holds nothing but cells that the run sees.
///
/// llama.cpp never says that a token was removed or a sequence copied. A run that sees only part
/// of a strand may mean either, so the strand stays as it is while any of the rest is live.
class Planner {
 public:
  Planner(Strands& strands, const CellTable& cells)
      : strands_(strands), cells_(cells), seen_(cells.size()) {}

  /// The step's appended cells may still be in another strand's pages only.
  Step plan(Run run);

  /// Whether some run has lost sight of tokens older than those that it sees.
  [[nodiscard]] bool left_holes() const { return left_holes_; }

 private:
  struct Match {
    Strands::iterator strand;
    std::size_t seen = 0;
    std::size_t unseen = 0;  // Of the live entries.
  };

  [[nodiscard]] bool sees(const Entry& entry) const {
    return seen_[entry.cell] != 0 && entry.live(cells_);
  }

  [[nodiscard]] Match best_match(int stream) const;
  Strand& claim(int stream);
  void cut_to_seen(Strand& strand);

  Strands& strands_;
  const CellTable& cells_;
  std::vector<std::uint8_t> seen_;  // By cell, for the run in hand.
  std::vector<const Strand*> claimed_;
  bool left_holes_ = false;
};

}  // namespace tightkv::llama
