// A running score for each token, from the attention that queries give it.
#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "eviction/policy.h"
#include "lanes/tally_block.h"

namespace tightkv::detail {

/// Lets a policy ask what a query would see from elsewhere.
class QueryMover {
 public:
  virtual ~QueryMover() = default;

  /// Edits the query of the call's token number `token`. Returns how many positions beyond its own
  /// it may see, such that later tokens never see less far.
  virtual std::int64_t move(std::int64_t token, float* query) const = 0;
};

/// Folds the attention of some of one head's query rows into `weights`, as Kernels::weigh does.
/// Those start at the lane's page number `first_page`.
using WeighRows = std::function<void(int head, std::int64_t first_row, int rows,
                                     std::size_t first_page, float* weights)>;

struct Tallying {
  Reduction reduction;
  std::size_t pages = std::numeric_limits<int>::max();  // Only so many last ones are weighed.
  bool coarse = false;  // Weights keep 8 significant bits, which halves a tally of their maxima.
};

/// Has `weigh` cover so many `rows` of the call's `queries` in every lane, on several threads, and
/// folds that into its kTally.
void tally_rows(const LayerRef& ref, const Queries& queries, std::int64_t rows, const Tallying& how,
                const WeighRows& weigh);

/// Folds every query's softmax into its lane's kTally.
void tally_attention(const LayerRef& ref, const Queries& queries, Reduction reduction,
                     const QueryMover* mover);

/// A lane's kTally. Tokens that no query has seen keep their score of 0.
void read_tally(const Lane& lane, std::span<float> scores);

/// Folds `weights`, [pages][64] as Kernels::weigh gives them, into a score for each of the pages'
/// tokens. A score keeps its sign.
void fold_page_weights(std::span<const Page> pages, const float* weights, Reduction reduction,
                       float* scores);

}  // namespace tightkv::detail
