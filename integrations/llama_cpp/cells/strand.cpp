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
  std::vector<std::int64_t> positions;
  for (std::size_t i = 0; i < flags.size(); ++i) {
    if (!flags[i]) continue;
    thinned.entries.push_back(entries[i]);
    positions.push_back(entries[i].position);
  }
  thinned.cut_back();
  for (std::optional<Sequence>& sequence : thinned.sequences) {
    if (!sequence) continue;
    for (int head = 0;; ++head) {
      try {
        static_cast<void>(sequence->scores(0, head));
      } catch (const std::invalid_argument&) {
        break;
      }
      sequence->retain(0, head, positions);
    }
  }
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
