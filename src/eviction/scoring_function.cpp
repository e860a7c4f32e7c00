#include "eviction/scoring_function.h"

#include <cmath>

#include "common/errors.h"
#include "eviction/recent_queries.h"
#include "lanes/read.h"

namespace tightkv::detail {
namespace {

thread_local bool scoring = false;

struct WhileScoring {
  WhileScoring() { scoring = true; }
  ~WhileScoring() { scoring = false; }
  WhileScoring(const WhileScoring&) = delete;
  WhileScoring& operator=(const WhileScoring&) = delete;
};

ScoringInput input_for(const LayerRef& ref) {
  ScoringInput input{ref.config.index, 1, {}, {}};
  const SideFormat shape = ref.config.format.queries();
  for (const Lane& lane : ref.layer.lanes) {
    input.tokens.push_back(read_visible(ref, lane));
    std::vector<float>& rows = input.queries.emplace_back();
    const Queries recent = recent_queries(ref.config.format, lane, kFunctionWindow).queries;
    input.group = std::max(input.group, recent.group);
    Scratch scratch;
    auto* row = scratch.take<float>(shape.width);
    for (std::int64_t i = 0; i < recent.rows(); ++i) {
      recent.load(ref.runtime.kernels, 0, i, row);
      for (int channel = 0; channel < shape.dim; ++channel)
        rows.push_back(row[channel] * recent.scale);
    }
  }
  return input;
}

}  // namespace

LayerScores call_scoring_function(const ScoringFunction& function, const LayerRef& ref) {
  const WhileScoring guard;
  LayerScores scores = function(input_for(ref));
  const std::vector<Lane>& lanes = ref.layer.lanes;
  if (scores.size() != lanes.size()) {
    refuse("the policy returned scores for ", scores.size(), " heads of layer ", ref.config.index,
           ", which has ", lanes.size(), " KV heads; return an array for each");
  }
  for (std::size_t head = 0; head < lanes.size(); ++head) {
    const std::vector<float>& own = scores[head];
    if (std::ssize(own) != lanes[head].held) {
      refuse("the policy returned ", own.size(), " scores for head ", head, " of layer ",
             ref.config.index, ", which holds ", lanes[head].held,
             " tokens; return one for each key");
    }
    if (std::any_of(own.begin(), own.end(), [](float score) { return std::isnan(score); })) {
      refuse("the policy returned NaN for head ", head, " of layer ", ref.config.index,
             ", which has no rank; return numbers");
    }
  }
  return scores;
}

void check_not_scoring() {
  if (scoring) refuse("a policy's function cannot use a sequence; score by what it is given");
}

}  // namespace tightkv::detail
