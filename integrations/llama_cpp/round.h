#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "cells/cell_cache.h"
#include "host/host.h"

namespace tightkv::llama {

class AttentionNode;

Unservable flash_attention_is_off();

/// Follows llama.cpp's batches through one cache. Another back end may cut a batch's graph into
/// hundreds of pieces, so a batch is known to begin only when a layer comes round again.
///
/// Nodes are shown to it in order, before any of their piece is computed. Every call may throw
/// Unservable.
class Rounds {
 public:
  /// A piece of a graph begins.
  void start_piece() { attends_in_piece_ = false; }

  /// A SET_ROWS node.
  void write(CellCache& cache, const ggml::Host& host, const ggml::Tensor& node, Part part);

  /// Returns nothing if ggml is to compute the node after all, and then every token is staged.
  std::optional<MaskId> attend(CellCache& cache, const ggml::Host& host,
                               const AttentionNode& attention,
                               std::span<ggml::Tensor* const> nodes);

  /// An operation that tightkv does not know is about to use the tensors.
  void expose(CellCache& cache, const char* op_name);

  /// The graph stopped half way, so llama.cpp drops the batch.
  void fail(CellCache& cache) noexcept;

 private:
  void begin(CellCache& cache);

  std::vector<Cell> written_;
  std::vector<bool> layers_written_;
  std::vector<const void*> attended_;  // Nodes.
  std::map<const ggml::Tensor*, MaskId> masks_;
  std::int64_t settled_before_ = 0;
  bool open_ = false;
  bool attends_in_piece_ = false;

  const char* exposed_to_ = nullptr;  // In this round.
  bool told_of_exposure_ = false;
  int wasted_rounds_ = 0;  // In a row.
};

}  // namespace tightkv::llama
