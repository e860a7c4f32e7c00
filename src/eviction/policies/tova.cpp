// TOVA (Oren et al. 2024): the last query's attention, averaged over all the heads of the layer, so
// that they keep the same tokens. That query's own token scores infinity.
#include <limits>
#include <unordered_map>

#include "eviction/recent_queries.h"
#include "lanes/read.h"

namespace tightkv::detail::tova {
namespace {

class Tova final : public RecentQueryScorer {
 public:
  Tova() : RecentQueryScorer(1) {}

  [[nodiscard]] LayerScores score(const LayerRef& ref) const override {
    LayerScores scores = score_each_lane(ref, [&](const Lane& lane, std::span<float> attention) {
      const std::int64_t own = add_mean_attention(ref, lane, attention);
      const std::vector<std::int32_t> positions = positions_of(ref.config, lane);
      for (std::size_t i = positions.size(); i-- > 0 && positions[i] >= own;) {
        attention[i] = std::numeric_limits<float>::infinity();
      }
    });
    std::unordered_map<std::int32_t, float> mean;  // By position, since lanes may differ.
    std::vector<std::vector<std::int32_t>> positions;
    for (std::size_t head = 0; head < scores.size(); ++head) {
      positions.push_back(positions_of(ref.config, ref.layer.lanes[head]));
      for (std::size_t i = 0; i < scores[head].size(); ++i) {
        mean[positions[head][i]] += scores[head][i] / static_cast<float>(scores.size());
      }
    }
    for (std::size_t head = 0; head < scores.size(); ++head) {
      for (std::size_t i = 0; i < scores[head].size(); ++i)
        scores[head][i] = mean[positions[head][i]];
    }
    return scores;
  }
};

}  // namespace

extern const PolicyInfo kInfo{.name = "tova",
                              .share = Share::kHead,
                              .needs_queries = true,
                              .needs_rope = false,
                              .make = make_scorer<Tova>};

}  // namespace tightkv::detail::tova
