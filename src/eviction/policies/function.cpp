// What a cache keeps for a scoring function. The function itself is in no snapshot.
#include "common/errors.h"
#include "eviction/recent_queries.h"

namespace tightkv::detail::function {
namespace {

class Function final : public RecentQueryScorer {
 public:
  Function() : RecentQueryScorer(kFunctionWindow) {}

  [[nodiscard]] LayerScores score(const LayerRef& /*ref*/) const override {
    refuse("the policy is a Python function, but this cache was given none; pass it as policy=");
  }
};

}  // namespace

extern const PolicyInfo kInfo{.name = "function",
                              .share = Share::kHead,
                              .needs_queries = false,
                              .needs_rope = false,
                              .make = make_scorer<Function>};

}  // namespace tightkv::detail::function
