// SnapKV (Li et al. 2024): what the last `window` queries attend to, smoothed over `kernel` tokens
// with a mean, as kvpress does. The window's own tokens score infinity. After an eviction,
// neighbours are the tokens held next to each other.
#include <limits>

#include "common/errors.h"
#include "eviction/recent_queries.h"
#include "lanes/read.h"

namespace tightkv::detail::snapkv {
namespace {

class SnapKv final : public RecentQueryScorer {
 public:
  explicit SnapKv(Parameters& parameters)
      : RecentQueryScorer(parameters.whole("window", 64, 1, 4096)),
        kernel_(parameters.whole("kernel", 15, 1, 255)),
        first_kernel_(parameters.given("kernel") ? kernel_ : 5) {
    if (kernel_ % 2 == 0) refuse("kernel of policy \"snapkv\" is ", kernel_, "; use an odd number");
  }

  [[nodiscard]] LayerScores score(const LayerRef& ref) const override {
    const int kernel = ref.layer.new_defaults ? kernel_ : first_kernel_;
    return score_each_lane(ref, [&](const Lane& lane, std::span<float> scores) {
      std::vector<float> attention(scores.size());
      const std::int64_t window_start = add_mean_attention(ref, lane, attention);
      const std::vector<std::int32_t> positions = positions_of(ref.config, lane);
      const std::ptrdiff_t older =
          std::lower_bound(positions.begin(), positions.end(), window_start) - positions.begin();
      for (std::ptrdiff_t i = 0; i < older; ++i) {
        const std::ptrdiff_t end = std::min(i + kernel / 2 + 1, older);
        for (std::ptrdiff_t j = std::max<std::ptrdiff_t>(i - kernel / 2, 0); j < end; ++j) {
          scores[i] += attention[j] / static_cast<float>(kernel);
        }
      }
      std::fill(scores.begin() + older, scores.end(), std::numeric_limits<float>::infinity());
    });
  }

 private:
  int kernel_;        // By default wide enough to keep a number of seven digits whole.
  int first_kernel_;  // For a sequence that release 0.1.0 saved.
};

}  // namespace

extern const PolicyInfo kInfo{.name = "snapkv",
                              .share = Share::kLayer,
                              .needs_queries = true,
                              .needs_rope = false,
                              .make = make_scorer<SnapKv>};

}  // namespace tightkv::detail::snapkv
