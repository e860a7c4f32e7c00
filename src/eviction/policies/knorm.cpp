// Keys of low norm draw the most attention (Devoto et al. 2024).
#include "eviction/norm.h"
#include "eviction/policy.h"
#include "lanes/read.h"

namespace tightkv::detail::knorm {
namespace {

class KeyNorm final : public Scorer {
 public:
  [[nodiscard]] LayerScores score(const LayerRef& ref) const override {
    return score_each_lane(ref, [&](const Lane& lane, std::span<float> scores) {
      for_each_token(ref, lane, Decoded::kWholeKeys,
                     [&](std::span<const float> key, std::size_t i) {
                       scores[i] = static_cast<float>(-norm(key));
                     });
    });
  }
};

}  // namespace

extern const PolicyInfo kInfo{.name = "knorm",
                              .share = Share::kHead,
                              .needs_queries = false,
                              .needs_rope = false,
                              .make = make_scorer<KeyNorm>};

}  // namespace tightkv::detail::knorm
