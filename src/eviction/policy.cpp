#include "eviction/policy.h"

#include <array>
#include <cmath>

#include "common/errors.h"
#include "eviction/defaults.h"
#include "eviction/query_sample.h"
#include "eviction/undo.h"

// Each name is a file in policies/.
#define TIGHTKV_FOR_EACH_POLICY(X) \
  X(echo)                          \
  X(expected_attention)            \
  X(far_echo) X(function) X(h2o) X(keydiff) X(knorm) X(snapkv) X(streaming) X(tova)

namespace tightkv::detail {

#define TIGHTKV_DECLARE(policy)  \
  namespace policy {             \
  extern const PolicyInfo kInfo; \
  }
TIGHTKV_FOR_EACH_POLICY(TIGHTKV_DECLARE)

namespace {

const PolicyInfo& find_policy(std::string_view name) {
#define TIGHTKV_LIST(policy) policy::kInfo,
  static const std::array policies{TIGHTKV_FOR_EACH_POLICY(TIGHTKV_LIST)};
  return find_named(policies, "policy", name);
}

}  // namespace

double Parameters::real(std::string_view name, double fallback, double least, double most) {
  known_.push_back({name});
  const auto given = policy_.parameters.find(std::string(name));
  if (given == policy_.parameters.end()) return fallback;
  if (std::isnan(given->second) || given->second < least || given->second > most) {
    refuse(name, " of policy \"", policy_.name, "\" is ", given->second, "; use a value from ",
           least, " to ", most);
  }
  return given->second;
}

int Parameters::whole(std::string_view name, int fallback, int least, int most) {
  const double value = real(name, fallback, least, most);
  if (value != std::floor(value)) {
    refuse(name, " of policy \"", policy_.name, "\" is ", value, "; use a whole number");
  }
  return static_cast<int>(value);
}

bool Parameters::given(std::string_view name) const {
  return policy_.parameters.contains(std::string(name));
}

void Parameters::refuse_the_rest() const {
  for (const auto& parameter : policy_.parameters) {
    if (known_.empty()) {
      refuse("policy \"", policy_.name, "\" takes no parameters; leave out ", parameter.first);
    }
    find_named(known_, policy_.name + " parameter", parameter.first);
  }
}

ActivePolicy::ActivePolicy(const CacheOptions& options, std::span<const LayerConfig> layers)
    : ActivePolicy(options.policy.value_or(default_policy(options)), layers) {
  if (!options.policy)
    of_keys_ = std::make_unique<ActivePolicy>(Policy{.name = std::string(kPolicyOfKeys)}, layers);
}

ActivePolicy::ActivePolicy(const Policy& policy, std::span<const LayerConfig> layers)
    : info_(&find_policy(policy.name)),
      share_(policy.share.value_or(info_->share)),
      summaries_(policy.summaries),
      has_default_tally_(policy.name == kDefaultPolicy && policy.parameters.empty()) {
  check_range("summaries", summaries_, 0, kMaxSummaries);
  Parameters parameters(policy);
  scorer_ = info_->make(parameters);
  parameters.refuse_the_rest();
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if (info_->needs_rope && layers[i].window == 0 && !layers[i].rope) {
      refuse("policy \"", policy.name, "\" turns queries by the model's RoPE, but layer ", i,
             " has no rope; pass rope, or use a policy such as \"keydiff\"");
    }
  }
}

const ActivePolicy& ActivePolicy::for_sequence(std::span<const Layer> layers) const {
  return of_keys_ && mostly_unscored(layers) ? *of_keys_ : *this;
}

int ActivePolicy::summaries(const Layer& layer) const {
  const bool sampled = layer.sampled || layer.lanes.front().attachments[kQuerySample] != nullptr;
  return of_keys_ && sampled ? kDefaultSummaries : summaries_;
}

void ActivePolicy::score_by(ScoringFunction function) { function_ = std::move(function); }

// A score compares tokens across the whole lane, so no policy knows of chunks.

void ActivePolicy::observe(const LayerRef& ref, Queries queries) const {
  if (!follows(ref)) return;
  queries.mask.chunk = 0;
  if (info_->totals != Totals::kNone) note_call(ref, queries);
  scorer_->observe(ref, queries);
  if (summaries(ref.layer) != 0) sample_queries(ref, queries);
}

void ActivePolicy::observe_once_sealed(const LayerRef& ref, Queries queries) const {
  queries.mask.chunk = 0;
  if (follows(ref)) scorer_->observe_once_sealed(ref, queries);
}

void ActivePolicy::truncate(const LayerRef& ref) const {
  if (info_->totals != Totals::kNone && follows(ref)) take_back_queries(ref, *scorer_);
  scorer_->truncate(ref);
  trim_query_sample(ref);
}

bool ActivePolicy::valid_state(const LayerConfig& config, const Lane& lane) const {
  return scorer_->valid_memory(config, lane) && valid_query_sample(config.format, lane) &&
         valid_undo(config, lane, *scorer_);
}

LayerScores ActivePolicy::score(const LayerRef& ref) const {
  if (function_) return call_scoring_function(function_, ref);
  for (const Lane& lane : ref.layer.lanes) {
    if (info_->needs_queries && !of_keys_ && lane.held != 0 &&
        lane.attachments[kTally] == nullptr && lane.attachments[kPolicyMemory] == nullptr) {
      refuse("policy \"", info_->name, "\" scores by queries, and has none for these ",
             ref.layer.length, " tokens; fill the sequence with attend instead of append, attend ",
             "again after a long rollback, or use a policy such as \"keydiff\"");
    }
  }
  LayerScores scores = scorer_->score(ref);
  const std::vector<Lane>& lanes = ref.layer.lanes;
  if (of_keys_ && std::any_of(lanes.begin(), lanes.end(), count_unscored)) {
    const LayerScores by_keys = of_keys_->score(ref);
    for (std::size_t head = 0; head < lanes.size(); ++head)
      rank_unscored(lanes[head], by_keys[head], scores[head]);
  }
  for (const std::vector<float>& lane : scores) {
    if (std::any_of(lane.begin(), lane.end(), [](float score) { return std::isnan(score); })) {
      refuse("policy \"", info_->name, "\" overflows float32 on these keys and queries; ",
             "use another policy, or pass scores");
    }
  }
  return scores;
}

LayerScores score_each_lane(const LayerRef& ref,
                            const std::function<void(const Lane&, std::span<float>)>& score) {
  LayerScores scores(ref.layer.lanes.size());
  ref.runtime.executor.run(scores.size(), [&](std::size_t head) {
    const Lane& lane = ref.layer.lanes[head];
    scores[head].resize(lane.held);
    if (lane.held != 0) score(lane, scores[head]);
  });
  return scores;
}

}  // namespace tightkv::detail
