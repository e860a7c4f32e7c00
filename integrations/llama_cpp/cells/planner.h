// Finds or makes the strand in which a run's tokens lie in the order that it needs.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cells/mask.h"
#include "cells/strands.h"

namespace tightkv::llama {

/// A run, placed in a strand, which is then in use.
struct Step {
  Strand* strand = nullptr;  // Null if the queries see nothing.
  std::vector<int> queries;
  std::vector<detail::Sight> sights;  // By query, in the strand's positions.
  std::vector<int> rows;              // Of the batch, which are appended to the strand.
  std::int32_t held = 0;              // The strand's size before that.
};

/// Gives a run of a batch that writes a strand of its own, which ends with the tokens that it
/// holds.
Step plan_append(Run run, int stream, Strands& strands, CellTable& cells);

/// For a run that has no tokens of its own. It changes no strand, but with `may_splice` it adds one
/// if it must. Without, it then returns nothing.
std::optional<Step> plan_reading(Run run, bool may_splice, Strands& strands,
                                 const CellTable& cells);

}  // namespace tightkv::llama
