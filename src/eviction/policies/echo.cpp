// Echo, this project's own policy. A question about a passage makes queries like those that the
// passage itself made. So each query is turned, by RoPE, to `ahead` positions past the end of its
// chunk, where a question would stand, and a key scores the largest weight that any such query
// gives it. That is close to KVzip (Kim et al. 2025), without running the model a second time.
#include "eviction/tally.h"
#include "lanes/rope.h"

namespace tightkv::detail::echo {
namespace {

/// Moves the queries of a call, taken `chunk` at a time.
class PastTheChunk final : public QueryMover {
 public:
  PastTheChunk(const Rope& rope, std::int64_t tokens, int chunk, int ahead, Scratch& scratch)
      : tokens_(tokens),
        chunk_(chunk),
        turns_(scratch.span<Turn>(std::min<std::int64_t>(tokens, chunk))) {
    for (std::size_t later = 0; later < turns_.size(); ++later) {
      turns_[later] = Turn::by(rope, static_cast<double>(later + 1 + ahead), scratch);
    }
  }

  std::int64_t move(std::int64_t token, float* query) const override {
    const std::int64_t later = std::min(tokens_, round_up(token + 1, chunk_)) - 1 - token;
    turns_[later].apply(query);
    return later;
  }

 private:
  std::int64_t tokens_;
  std::int64_t chunk_;
  std::span<Turn> turns_;  // By how many tokens of the chunk come after the query's.
};

class Echo final : public Scorer {
 public:
  explicit Echo(Parameters& parameters)
      : ahead_(parameters.whole("ahead", 128, 0, 1 << 24)),
        chunk_(parameters.whole("chunk", 512, 1, 1 << 24)) {}

  void observe(const LayerRef& ref, const Queries& queries) const override {
    Scratch scratch;
    const PastTheChunk mover(*ref.config.rope, queries.tokens(), chunk_, ahead_, scratch);
    tally_attention(ref, queries, Reduction::kMax, &mover);
  }

  [[nodiscard]] LayerScores score(const LayerRef& ref) const override {
    return score_each_lane(ref, read_tally);
  }

 private:
  int ahead_;
  int chunk_;
};

}  // namespace

extern const PolicyInfo kInfo{.name = "echo",
                              .share = Share::kModel,
                              .needs_queries = true,
                              .needs_rope = true,
                              .totals = Totals::kTally,
                              .make = make_scorer<Echo>};

}  // namespace tightkv::detail::echo
