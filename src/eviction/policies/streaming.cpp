// StreamingLLM (Xiao et al. 2023): the sinks and the newest tokens stay. Positions are not
// renumbered; a window with `shift_sinks` does that.
#include "eviction/policy.h"
#include "lanes/read.h"

namespace tightkv::detail::streaming {
namespace {

class Streaming final : public Scorer {
 public:
  [[nodiscard]] LayerScores score(const LayerRef& ref) const override {
    // Counted back from the newest, so that float's precision goes to the tokens that compete.
    return score_each_lane(ref, [&](const Lane& lane, std::span<float> scores) {
      const std::vector<std::int32_t> positions = positions_of(ref.config, lane);
      for (std::size_t i = 0; i < scores.size(); ++i) {
        scores[i] = static_cast<float>(positions[i] - ref.layer.length);
      }
    });
  }
};

}  // namespace

extern const PolicyInfo kInfo{.name = "streaming",
                              .share = Share::kHead,
                              .needs_queries = false,
                              .needs_rope = false,
                              .make = make_scorer<Streaming>};

}  // namespace tightkv::detail::streaming
