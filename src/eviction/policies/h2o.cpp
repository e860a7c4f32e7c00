// H2O (Zhang et al. 2023): the attention that a token has received from all queries so far. The
// paper's sum favours old tokens, so by default it is divided by the token's age, as in kvpress's
// ObservedAttentionPress. `mean` = 0 gives the sum.
#include "eviction/tally.h"
#include "lanes/read.h"

namespace tightkv::detail::h2o {
namespace {

class HeavyHitters final : public Scorer {
 public:
  explicit HeavyHitters(Parameters& parameters) : mean_(parameters.whole("mean", 1, 0, 1) != 0) {}

  void observe(const LayerRef& ref, const Queries& queries) const override {
    tally_attention(ref, queries, Reduction::kSum, nullptr);
  }

  [[nodiscard]] LayerScores score(const LayerRef& ref) const override {
    return score_each_lane(ref, [&](const Lane& lane, std::span<float> scores) {
      read_tally(lane, scores);
      if (!mean_) return;
      const std::vector<std::int32_t> positions = positions_of(ref.config, lane);
      for (std::size_t i = 0; i < scores.size(); ++i) {
        scores[i] /= static_cast<float>(ref.layer.length - positions[i]);
      }
    });
  }

 private:
  bool mean_;
};

}  // namespace

extern const PolicyInfo kInfo{.name = "h2o",
                              .share = Share::kHead,
                              .needs_queries = true,
                              .needs_rope = false,
                              .totals = Totals::kTally,
                              .make = make_scorer<HeavyHitters>};

}  // namespace tightkv::detail::h2o
