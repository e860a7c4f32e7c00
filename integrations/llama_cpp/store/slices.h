// Tokens meet only in attention. So once the cache has some of a batch's tokens, the graph need be
// computed only for the others.
#pragma once

#include <deque>
#include <memory>
#include <unordered_map>
#include <vector>

#include "graph/inputs.h"
#include "store/anatomy.h"
#include "store/slice_rules.h"

namespace tightkv::llama {

/// How a graph in the CPU's memory can be cut down to some of its tokens. It goes back from the
/// writes and the outputs, and finds where each result has the numbers that those need.
class SlicePlan {
 public:
  /// Throws Unservable if some node that matters mixes tokens, or may.
  SlicePlan(const ggml::Host& host, const Anatomy& graph, bool with_outputs);

 private:
  friend class SlicedGraph;

  /// Where a tensor has its tokens.
  struct TokenAxis {
    int axis = 0;
    std::int64_t per_token = 1;  // Indices.
    std::int64_t streams = 1;    // Along the last axis, which then share the tokens out.
  };

  struct Step {
    ggml::Tensor* node;
    std::optional<SliceRule> rule{};  // None if the node is computed as it is.
    TokenAxis tokens{};
  };

  static constexpr std::size_t kWhole = 0;

  [[nodiscard]] std::optional<TokenAxis> token_axis(const ggml::Tensor& tensor, std::size_t stride,
                                                    std::size_t offset) const;
  void need(const ggml::Tensor& reader, const ggml::Tensor* view, std::size_t stride);
  void need_tokens(const ggml::Tensor& reader, const ggml::Tensor& view, int axis);
  Step plan_write(ggml::Tensor& node);
  Step plan_whole(ggml::Tensor& node);
  Step plan_sliced(ggml::Tensor& node, std::size_t stride);

  const ggml::Host& host_;
  const Anatomy& graph_;
  std::unordered_map<const ggml::Tensor*, std::size_t> needed_;  // The bytes from token to token.
  std::vector<Step> steps_;                                      // The last node first.
};

/// A graph for `compute_graph` that computes only the tokens that are `wanted`. It works in the
/// memory of the whole, so it may overwrite the inputs too.
class SlicedGraph {
 public:
  SlicedGraph(const SlicePlan& plan, Wanted wanted);

  [[nodiscard]] ggml::Graph* graph() const { return graph_; }

 private:
  struct Range {
    std::int64_t start;
    std::int64_t size;
  };
  using Box = std::array<Range, 4>;

  static Box box_of(const ggml::Tensor& tensor);
  ggml::Tensor* slice(ggml::Tensor& tensor, const Box& box);
  ggml::Tensor* slice_of_positions(const ggml::Tensor& rope, Range tokens);
  void add_tokens(const SlicePlan::Step& step, Range tokens);
  void add_box(const SlicePlan::Step& step, const Box& box);

  const SlicePlan& plan_;
  std::deque<ggml::Tensor> tensors_;
  std::deque<std::vector<std::int32_t>> positions_;
  std::vector<ggml::Tensor*> nodes_;
  std::shared_ptr<ggml::Context> context_;
  ggml::Graph* graph_ = nullptr;
};

}  // namespace tightkv::llama
