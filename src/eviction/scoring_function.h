// A policy that is the caller's own function, for the Python package.
#pragma once

#include <functional>
#include <vector>

#include "tightkv/cache.h"

namespace tightkv::detail {

struct LayerRef;

/// [head][token held, oldest first]. Higher scores stay.
using LayerScores = std::vector<std::vector<float>>;

inline constexpr int kFunctionWindow = 64;  // Tokens whose queries a function is given.

/// What a function scores one layer by.
struct ScoringInput {
  int layer = 0;
  int group = 1;                            // Query heads to a KV head.
  std::vector<Tokens> tokens;               // [head]
  std::vector<std::vector<float>> queries;  // [head][recent token][group][head_dim], scaled.
};

/// Called on the thread of the call that evicts, while that call is under way.
using ScoringFunction = std::function<LayerScores(ScoringInput input)>;

/// Refuses scores of the wrong shape, or that are NaN.
LayerScores call_scoring_function(const ScoringFunction& function, const LayerRef& ref);

/// Refuses while this thread is inside a scoring function, where a sequence is locked, and a
/// transaction open.
void check_not_scoring();

}  // namespace tightkv::detail
