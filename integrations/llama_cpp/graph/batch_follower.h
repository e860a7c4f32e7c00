#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/layer_nodes.h"
#include "graph/rope_meter.h"

namespace tightkv::llama {

/// Follows llama.cpp's micro-batches through one cache. Another back end may cut a graph into
/// hundreds of pieces, so a batch is known to begin only when a layer is written again.
///
/// It is shown each piece's nodes before any is computed. Every call may throw Unservable.
class BatchFollower {
 public:
  /// Adds what a piece shows of the model, for a cache that has no pages yet. It gives it pages if
  /// the piece begins a batch, and either every layer or a whole batch has been seen. A layer that
  /// cannot be served gets a refusal, and only the last such throws.
  void describe(const ggml::Host& host, CellCache& cache, std::span<const LayerNode> nodes,
                std::span<ggml::Tensor* const> piece);

  /// Empty for a layer that has none.
  [[nodiscard]] std::string_view refusal_of(int layer) const {
    return layer < std::ssize(refusals_) ? refusals_[layer] : std::string_view();
  }

  /// These come in the graph's order, after `start_piece`.
  void start_piece() { piece_has_begun_ = false; }
  void write(CellCache& cache, const WriteNode& node);
  /// For a layer that is served.
  MaskId attend(const ggml::Host& host, CellCache& cache, const AttentionNode& node,
                std::span<ggml::Tensor* const> nodes);

  /// The graph stopped half way, so llama.cpp drops the batch.
  void fail(CellCache& cache) noexcept;

  /// A batch has come from the store instead.
  void skip(std::span<const std::int64_t> cells) {
    cells_.assign(cells.begin(), cells.end());
    written_.clear();
  }

  /// By the last batch.
  [[nodiscard]] std::size_t tokens_written() const { return cells_.size(); }

 private:
  [[nodiscard]] bool begins_batch(const CellCache& cache, Part part) const;
  void describe_node(const ggml::Host& host, CellCache& cache, const LayerNode& node,
                     std::span<ggml::Tensor* const> piece, RopeMeter& meter);
  void begin(CellCache& cache, std::span<const std::int64_t> cells, Wanted wanted);

  ModelDescription model_;
  std::vector<std::string> refusals_;  // By layer.
  std::vector<std::int64_t> cells_;
  std::vector<std::array<bool, 2>> written_;  // By layer and Side. Empty if no batch is in hand.
  std::map<const ggml::Tensor*, MaskId> masks_;
  bool piece_has_begun_ = false;
};

}  // namespace tightkv::llama
