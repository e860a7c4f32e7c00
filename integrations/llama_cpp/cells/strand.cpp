#include "cells/strand.h"

#include <algorithm>

namespace tightkv::llama {
namespace {

// Dropping tokens from the middle of a strand takes a pass over its pages.
constexpr std::size_t kDeadTokensWorthDropping = 256;

void drop_dead_tokens(Strand& strand, const CellTable& cells) {
  std::vector<bool> live(strand.entries.size());
  for (std::size_t i = 0; i < live.size(); ++i) live[i] = strand.entries[i].live(cells);
  strand.keep(live);
}

}  // namespace

Strand Strand::fork() const {
  Strand copy{stream, entries, std::vector<std::optional<Sequence>>(sequences.size())};
  for (std::size_t layer = 0; layer < sequences.size(); ++layer) {
    if (const auto& sequence = sequences[layer]) copy.sequences[layer] = sequence->fork();
  }
  return copy;
}

void Strand::keep(const std::vector<bool>& flags) {
  const auto first_dropped = std::find(flags.begin(), flags.end(), false);
  if (std::find(first_dropped, flags.end(), true) == flags.end()) {
    entries.resize(first_dropped - flags.begin());
    return cut_back();
  }
  Strand thinned = fork();
  thinned.entries.clear();
  for (std::size_t i = 0; i < flags.size(); ++i) {
    if (!flags[i]) continue;
    if (i != 0 && !flags[i - 1]) {
      for (std::optional<Sequence>& sequence : thinned.sequences) {
        if (sequence) sequence->remove(thinned.length(), entries[i].position);
      }
    }
    thinned.entries.push_back(entries[i]);
  }
  thinned.cut_back();
  *this = std::move(thinned);
}

void Strand::cut_back() {
  for (std::optional<Sequence>& sequence : sequences) {
    if (sequence) sequence->truncate(length());
  }
}

void tidy(Strands& strands, const CellTable& cells) {
  std::vector<std::uint8_t> covered(cells.size());
  for (auto strand = strands.end(); strand != strands.begin();) {
    --strand;
    std::size_t dead = 0;
    bool needed = false;
    for (const Entry& entry : strand->entries) {
      if (!entry.live(cells)) {
        ++dead;
      } else if (covered[entry.cell] == 0) {
        covered[entry.cell] = 1;
        needed = true;
      }
    }
    if (!needed) {
      strand = strands.erase(strand);
    } else if (dead >= kDeadTokensWorthDropping) {
      drop_dead_tokens(*strand, cells);
    }
  }
}

}  // namespace tightkv::llama
