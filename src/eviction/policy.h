// A policy only scores. What stays, and freeing the rest, is cache/eviction.h's business.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "attention/queries.h"
#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// [head][token held, oldest first]. Higher scores stay.
using LayerScores = std::vector<std::vector<float>>;

/// Shared by all sequences and threads. What it learns goes in a lane's kTally or kPolicyMemory.
class Scorer {
 public:
  virtual ~Scorer() = default;

  /// Sees the queries of the tokens just written. The layer's lanes are under edit.
  virtual void observe(const LayerRef& /*ref*/, const Queries& /*queries*/) const {}

  /// Tokens after `gap` have moved down to its start. The layer's lanes are under edit.
  virtual void close_gap(const LayerRef& /*ref*/, const PositionRange& /*gap*/) const {}

  [[nodiscard]] virtual LayerScores score(const LayerRef& ref) const = 0;

  /// Whether a loaded lane's kPolicyMemory, or its lack of one, is safe for the calls above.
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
  void refuse_the_rest() const;

 private:
  struct Known {
    std::string_view name;
  };

  const Policy& policy_;
  std::vector<Known> known_;
};

struct PolicyInfo {
  std::string_view name;
  Share share;  // What suits its scores.
  bool needs_queries;
  bool needs_rope;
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

/// A policy with its parameters.
class ActivePolicy {
 public:
  ActivePolicy(const Policy& policy, std::span<const LayerConfig> layers);

  [[nodiscard]] Share share() const { return share_; }

  void observe(const LayerRef& ref, Queries queries) const {
    queries.mask.chunk = 0;  // A score compares tokens across the whole lane.
    if (ref.config.window == 0) scorer_->observe(ref, queries);
  }

  void close_gap(const LayerRef& ref, const PositionRange& gap) const {
    scorer_->close_gap(ref, gap);
  }

  /// Refuses if the policy has not seen the queries it needs.
  [[nodiscard]] LayerScores score(const LayerRef& ref) const;

  /// Whether this policy can work with what a loaded lane holds in kTally and kPolicyMemory.
  [[nodiscard]] bool valid_state(const LayerConfig& config, const Lane& lane) const {
    const bool both =
        lane.attachments[kTally] != nullptr && lane.attachments[kPolicyMemory] != nullptr;
    return !both && scorer_->valid_memory(config, lane);
  }

 private:
  const PolicyInfo* info_;
  Share share_;
  std::unique_ptr<Scorer> scorer_;
};

/// Calls `score(lane, scores)` for every lane that holds tokens, in parallel, with zeros to fill
/// in.
LayerScores score_each_lane(const LayerRef& ref,
                            const std::function<void(const Lane&, std::span<float>)>& score);

}  // namespace tightkv::detail
