// A policy only scores. What stays, and freeing the rest, is cache/eviction.h's business.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "attention/queries.h"
#include "eviction/scoring_function.h"
#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// Shared by all sequences and threads. What it learns goes in a lane's kTally or kPolicyMemory.
class Scorer {
 public:
  virtual ~Scorer() = default;

  /// Sees the queries of the tokens just written. The layer's lanes are under edit.
  virtual void observe(const LayerRef& /*ref*/, const Queries& /*queries*/) const {}

  /// The same, once the call's older pages are sealed, and so are faster to read.
  virtual void observe_once_sealed(const LayerRef& /*ref*/, const Queries& /*queries*/) const {}

  /// The layer has lost its newest tokens. Its lanes are under edit.
  virtual void truncate(const LayerRef& /*ref*/) const {}

  /// Tokens after `gap` have moved down to its start. The layer's lanes are under edit.
  virtual void close_gap(const LayerRef& /*ref*/, const PositionRange& /*gap*/) const {}

  [[nodiscard]] virtual LayerScores score(const LayerRef& ref) const = 0;

  /// Whether a loaded lane's kPolicyMemory and kTally, or their lack, are safe for the calls above.
  [[nodiscard]] virtual bool valid_memory(const LayerConfig& /*config*/, const Lane& lane) const {
    return lane.attachments[kPolicyMemory] == nullptr;
  }
};

/// The user's parameters. A policy asks for each of its own; any other is refused.
class Parameters {
 public:
  explicit Parameters(const Policy& policy) : policy_(policy) {}

  double real(std::string_view name, double fallback, double least, double most);
  int whole(std::string_view name, int fallback, int least, int most);
  [[nodiscard]] bool given(std::string_view name) const;
  [[nodiscard]] bool none_given() const { return policy_.parameters.empty(); }
  void refuse_the_rest() const;

 private:
  struct Known {
    std::string_view name;
  };

  const Policy& policy_;
  std::vector<Known> known_;
};

/// Where a policy adds up what all queries have done.
enum class Totals : std::uint8_t { kNone, kTally, kMemory };

struct PolicyInfo {
  std::string_view name;
  Share share;  // What suits its scores.
  bool needs_queries;
  bool needs_rope;
  Totals totals = Totals::kNone;
  std::unique_ptr<Scorer> (*make)(Parameters& parameters);
};

template <class Concrete>
std::unique_ptr<Scorer> make_scorer(Parameters& parameters) {
  if constexpr (std::is_constructible_v<Concrete, Parameters&>) {
    return std::make_unique<Concrete>(parameters);
  } else {
    return std::make_unique<Concrete>();
  }
}

/// A policy with its parameters: the one that the options name, or else the default.
class ActivePolicy {
 public:
  ActivePolicy(const CacheOptions& options, std::span<const LayerConfig> layers);
  ActivePolicy(const Policy& policy, std::span<const LayerConfig> layers);

  /// The one that scores a sequence with these layers.
  [[nodiscard]] const ActivePolicy& for_sequence(std::span<const Layer> layers) const;

  [[nodiscard]] Share share() const { return share_; }

  /// The default also makes them for any layer whose queries it samples.
  [[nodiscard]] int summaries(const Layer& layer) const;

  [[nodiscard]] bool has_tally() const { return info_->totals == Totals::kTally; }

  /// Whether its tally is the default policy's, which the prefixes of a store carry.
  [[nodiscard]] bool has_default_tally() const { return has_default_tally_; }

  /// Makes a cache whose policy is "function" score by `function`. Call before it has sequences.
  void score_by(ScoringFunction function);

  void observe(const LayerRef& ref, Queries queries) const;
  void observe_once_sealed(const LayerRef& ref, Queries queries) const;
  void truncate(const LayerRef& ref) const;

  void close_gap(const LayerRef& ref, const PositionRange& gap) const {
    scorer_->close_gap(ref, gap);
  }

  /// Refuses if the policy has not seen the queries it needs.
  [[nodiscard]] LayerScores score(const LayerRef& ref) const;

  /// Whether this policy can work with a loaded lane's kTally, kPolicyMemory and kQuerySample.
  [[nodiscard]] bool valid_state(const LayerConfig& config, const Lane& lane) const;

 private:
  [[nodiscard]] bool follows(const LayerRef& ref) const {
    return ref.config.window == 0 && (!of_keys_ || ref.layer.scored);
  }

  const PolicyInfo* info_;
  Share share_;
  int summaries_;
  bool has_default_tally_;
  ScoringFunction function_;
  std::unique_ptr<Scorer> scorer_;
  std::unique_ptr<ActivePolicy> of_keys_;  // Only the default has one to fall back on.
};

/// Calls `score(lane, scores)` for every lane that holds tokens, in parallel, with zeros to fill
/// in.
LayerScores score_each_lane(const LayerRef& ref,
                            const std::function<void(const Lane&, std::span<float>)>& score);

}  // namespace tightkv::detail
