#include "graph/layer_nodes.h"

#include <algorithm>
#include <map>
#include <string_view>

#include "buffer/hooks.h"
#include "common/errors.h"

namespace tightkv::llama {
namespace {

int layer_of(const CacheBuffer& buffer, const ggml::Tensor& node) {
  const auto is_own = [&](const ggml::Tensor* tensor) {
    return member_of(tensor) != nullptr && member_of(tensor)->owner == &buffer;
  };
  return member_of(is_own(&node) ? &node : *std::find_if(node.src.begin(), node.src.end(), is_own))
      ->part.layer;
}

/// By their logits, those that are wholly in the piece.
std::map<const ggml::Tensor*, UnfusedAttention> unfused_in(const ggml::Host& host,
                                                           std::span<ggml::Tensor* const> piece) {
  std::map<const ggml::Tensor*, UnfusedAttention> found;
  for (auto node = piece.rbegin(); node != piece.rend(); ++node) {
    std::optional<UnfusedAttention> attention = UnfusedAttention::ending_in(host, **node);
    const auto is_in_piece = [&](const ggml::Tensor* other) {
      return std::find(node, piece.rend(), other) != piece.rend();
    };
    if (attention && is_in_piece(attention->logits) &&
        std::all_of(attention->between.begin(), attention->between.end(), is_in_piece))
      found.emplace(attention->logits, std::move(*attention));
  }
  return found;
}

}  // namespace

AttentionNode LayerNode::attention(const ggml::Host& host, Wanted wanted) const {
  return unfused ? AttentionNode(host, *unfused, wanted) : AttentionNode(*node, wanted);
}

std::vector<LayerNode> layer_nodes(const ggml::Host& host, const CacheBuffer& buffer,
                                   std::span<ggml::Tensor* const> touching,
                                   std::span<ggml::Tensor* const> piece) {
  const auto is_product = [&](const ggml::Tensor* node) { return node->op == host.ops.mul_mat; };
  std::map<const ggml::Tensor*, UnfusedAttention> unfused;
  if (std::any_of(touching.begin(), touching.end(), is_product)) unfused = unfused_in(host, piece);
  std::vector<const ggml::Tensor*> reading_values;
  for (const auto& [logits, attention] : unfused) {
    const bool is_copied = attention.values != attention.result->src[0];
    reading_values.push_back(is_copied ? attention.result->src[0] : attention.result);
  }
  std::vector<LayerNode> nodes;
  for (ggml::Tensor* node : touching) {
    if (std::count(reading_values.begin(), reading_values.end(), node) != 0) continue;
    LayerNode& added =
        nodes.emplace_back(LayerNode{LayerNode::kOther, layer_of(buffer, *node), node});
    if (const auto found = unfused.find(node); found != unfused.end())
      added.unfused = std::move(found->second);
    if (node->op == host.ops.attention || added.unfused) added.kind = LayerNode::kAttention;
    if (node->op == host.ops.set_rows && member_of(node->src[ggml::kNewRows]) == nullptr)
      added.kind = LayerNode::kWrite;
  }
  return nodes;
}

bool is_batch(std::span<const LayerNode> nodes) {
  return std::any_of(nodes.begin(), nodes.end(),
                     [](const LayerNode& node) { return node.kind != LayerNode::kOther; });
}

Unservable indexer_refusal() { return Unservable("they belong to an indexer"); }

Unservable refusal_of(const ggml::Host& host, const LayerNode& other) {
  if (std::string_view(host.op_name(other.node->op)) == "LIGHTNING_INDEXER")
    return indexer_refusal();
  if (other.node->op == host.ops.mul_mat) {
    return Unservable("their attention is computed in pieces, or in an unknown way",
                      "if flash attention is off, pass -fa on");
  }
  return Unservable(
      detail::message("the model applies ", host.op_name(other.node->op), " to them"));
}

void check_apart(const UnfusedAttention& attention, std::span<ggml::Tensor* const> piece) {
  const auto is_on_the_way = [&](const ggml::Tensor* node) {
    return node == attention.logits ||
           std::count(attention.between.begin(), attention.between.end(), node) != 0;
  };
  for (const ggml::Tensor* node : piece) {
    const bool is_used = is_on_the_way(node)
                             ? (node->flags & ggml::kIsOutput) != 0
                             : node != attention.result &&
                                   std::any_of(node->src.begin(), node->src.end(), is_on_the_way);
    if (is_used) throw Unservable("the model reads their attention weights");
  }
}

}  // namespace tightkv::llama
