// What the nodes of a piece of a graph do with each layer of one cache.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "graph/attention_node.h"
#include "graph/write_node.h"

namespace tightkv::llama {

class CacheBuffer;

struct LayerNode {
  enum Kind : std::uint8_t { kWrite, kAttention, kOther };

  Kind kind;
  int layer;
  ggml::Tensor* node;
  std::optional<UnfusedAttention> unfused{};  // Whose logits the node is.

  /// Throws Unservable.
  [[nodiscard]] AttentionNode attention(const ggml::Host& host, Wanted wanted = {}) const;
};

/// In the order of `touching`, which are the nodes of the piece that read or write the buffer.
std::vector<LayerNode> layer_nodes(const ggml::Host& host, const CacheBuffer& buffer,
                                   std::span<ggml::Tensor* const> touching,
                                   std::span<ggml::Tensor* const> piece);

/// Whether any of them writes or attends.
bool is_batch(std::span<const LayerNode> nodes);

/// Why a batch cannot have a node of the kind kOther.
Unservable refusal_of(const ggml::Host& host, const LayerNode& other);

/// That of a cache from which a model computes its masks. It gets no line, since the cache that is
/// attended through those masks has one for the same layers.
Unservable indexer_refusal();

/// Throws Unservable if the piece uses the nodes' results on the way in any other way.
void check_apart(const UnfusedAttention& attention, std::span<ggml::Tensor* const> piece);

}  // namespace tightkv::llama
