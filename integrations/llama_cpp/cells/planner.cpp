#include "cells/planner.h"

#include <algorithm>
#include <utility>

#include "common/errors.h"

namespace tightkv::llama {

Step Planner::plan(Run run) {
  for (const Cell cell : run.seen) {
    if (cell < 0 || cell >= cells_.size() || cells_.stamp(cell) == kEmpty) {
      detail::refuse("a query attends to cell ", cell,
                     ", which holds no token; clear the sequence, and read its text again");
    }
    seen_[cell] = 1;
  }
  Strand& strand = claim(run.seen.empty() ? 0 : run.seen.front() / cells_.cells_per_stream());
  for (const Entry& entry : strand.entries) seen_[entry.cell] = 0;

  const bool causal = run.causal();
  Step step{&strand, {}, std::move(run.queries), causal};
  for (const Cell cell : run.seen) {
    if (std::exchange(seen_[cell], 0) != 0) step.appended.push_back(cell);
  }
  // Any order gives the same attention, but the newest tokens are the ones that stay exact.
  std::sort(step.appended.begin(), step.appended.end(),
            [&](Cell a, Cell b) { return cells_.stamp(a) < cells_.stamp(b); });
  step.appended.insert(step.appended.end(), run.added.begin(), run.added.end());
  return step;
}

Planner::Match Planner::best_match(int stream) const {
  Match best{strands_.end()};
  for (auto strand = strands_.begin(); strand != strands_.end(); ++strand) {
    if (strand->stream != stream) continue;
    Match match{strand};
    for (const Entry& entry : strand->entries) {
      if (entry.live(cells_)) ++(seen_[entry.cell] != 0 ? match.seen : match.unseen);
    }
    if (match.seen > best.seen || (match.seen == best.seen && match.unseen <= best.unseen)) {
      best = match;
    }
  }
  return best;
}

Strand& Planner::claim(int stream) {
  const Match match = best_match(stream);
  if (match.seen == 0) {
    strands_.push_back({stream, {}, std::vector<std::optional<Sequence>>(cells_.layers())});
  } else if (match.unseen != 0 ||
             std::find(claimed_.begin(), claimed_.end(), &*match.strand) != claimed_.end()) {
    strands_.push_back(match.strand->fork());
  } else {
    strands_.splice(strands_.end(), strands_, match.strand);
  }
  Strand& strand = strands_.back();
  claimed_.push_back(&strand);
  if (strand.entries.size() != match.seen) cut_to_seen(strand);
  return strand;
}

void Planner::cut_to_seen(Strand& strand) {
  std::vector<bool> flags(strand.entries.size());
  for (std::size_t i = 0; i < flags.size(); ++i) flags[i] = sees(strand.entries[i]);
  left_holes_ = left_holes_ || !std::is_sorted(flags.rbegin(), flags.rend());
  strand.keep(flags);
}

}  // namespace tightkv::llama
