// Takes what it can of a batch from the store.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "store/named_batch.h"
#include "store/slices.h"

namespace tightkv::llama {

class Recall {
 public:
  using ComputeSome = std::function<ggml::Status(ggml::Graph*, Wanted)>;

  /// `compute_some` is empty unless the CPU can compute the whole graph.
  Recall(NamedBatch& batch, ComputeSome compute_some)
      : batch_(batch), compute_some_(std::move(compute_some)) {}

  /// Fills the caches, and returns whether that makes the graph's own pieces needless. If it does
  /// not, or throws, the graph can be computed as ever.
  bool prepare();

  /// Computes the tokens that the store lacked, and the outputs.
  ggml::Status compute_the_rest();

  /// Follows the graph's last piece, computed or not. Returns how many tokens were not computed.
  std::int64_t finish();

  /// Whether the graph can be cut down to some of its tokens. A line says why if it is odd that
  /// not.
  bool can_slice();

 private:
  void look_up(Text& text);
  bool prepare_slices();
  bool check_by_slice();
  bool prepare_whole();
  /// Whether the first tokens of its hit, which have been computed, are like the stored ones.
  [[nodiscard]] bool passes_check(const Text& text) const;
  bool check_new_hits();

  NamedBatch& batch_;
  ComputeSome compute_some_;
  std::optional<SlicePlan> plan_;
  std::vector<std::uint8_t> wanted_;
  std::optional<SlicedGraph> rest_;
  detail::Match outputs_;
  std::int64_t reused_ = 0;
  bool skipped_ = false;
};

}  // namespace tightkv::llama
