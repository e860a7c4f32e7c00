// KeyDiff (Park et al. 2025): the keys least like the head's mean direction stay. It scores the
// whole lane at once, where the paper goes block by block; a budget does that.
#include "eviction/norm.h"
#include "eviction/policy.h"
#include "lanes/read.h"

namespace tightkv::detail::keydiff {
namespace {

double inverse(double length) { return length == 0 ? 0 : 1 / length; }

class KeyDiff final : public Scorer {
 public:
  [[nodiscard]] LayerScores score(const LayerRef& ref) const override {
    return score_each_lane(ref, [&](const Lane& lane, std::span<float> scores) {
      std::vector<double> sum(ref.config.format.queries().dim);
      for_each_token(ref, lane, Decoded::kWholeKeys,
                     [&](std::span<const float> key, std::size_t /*i*/) {
                       const double unit = inverse(norm(key));
                       for (std::size_t channel = 0; channel < key.size(); ++channel) {
                         sum[channel] += key[channel] * unit;
                       }
                     });
      const std::vector<float> direction(sum.begin(), sum.end());
      const double length = norm(direction);
      for_each_token(
          ref, lane, Decoded::kWholeKeys, [&](std::span<const float> key, std::size_t i) {
            scores[i] =
                static_cast<float>(-dot<float>(key, direction) * inverse(norm(key) * length));
          });
    });
  }
};

}  // namespace

extern const PolicyInfo kInfo{.name = "keydiff",
                              .share = Share::kHead,
                              .needs_queries = false,
                              .needs_rope = false,
                              .make = make_scorer<KeyDiff>};

}  // namespace tightkv::detail::keydiff
