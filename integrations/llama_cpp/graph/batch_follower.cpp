#include "graph/batch_follower.h"

#include <algorithm>
#include <new>
#include <utility>

#include "buffer/hooks.h"
#include "graph/inputs.h"

namespace tightkv::llama {
namespace {

bool has_shape(const LayerDescription& layer) { return layer.shape.has_value(); }

void check_shape(const LayerDescription& layer, const AttentionNode& node) {
  if (layer.shape && layer.shape != node.shape())
    throw Unservable("a layer is attended with heads of two sizes");
}

/// Follows a layer's keys back from the cache to their RoPE.
void describe_keys(const ggml::Host& host, const ggml::Tensor& write, RopeMeter& meter,
                   LayerDescription& layer) {
  const bool latent = member_of(&write)->owner->is_latent();
  const ggml::Tensor* node = &unviewed(host, *write.src[ggml::kNewRows]);
  if (const int size = hadamard_size(host, *node);
      size != 0 && write.type != ggml::kFloat16 && !latent) {
    layer.mixed = size;
    node = &unviewed(host, *node->src[1]);
  }
  if (latent && std::string_view(host.op_name(node->op)) == "CONCAT")
    node = &unviewed(host, *node->src[1]);
  if (layer.rope || node->op != host.ops.rope) return;
  if (std::optional<MeasuredRope> measured = meter.measure(*node))
    layer.rope = std::move(measured->rope);
}

}  // namespace

void BatchFollower::describe_node(const ggml::Host& host, CellCache& cache, const LayerNode& node,
                                  std::span<ggml::Tensor* const> piece, RopeMeter& meter) {
  LayerDescription& layer = model_[node.layer];
  if (node.kind == LayerNode::kOther) throw llama::refusal_of(host, node);
  if (node.kind == LayerNode::kWrite) {
    if (WriteNode(host, *node.node).part().side == kKeys)
      describe_keys(host, *node.node, meter, layer);
    return;
  }
  if (node.unfused) check_apart(*node.unfused, piece);
  const AttentionNode attention = node.attention(host);
  static_cast<void>(attention.masks(host, piece));
  check_shape(layer, attention);
  layer.shape = attention.shape();
  if (layer.mixed != 0 && layer.shape->key_dim % layer.mixed != 0)
    throw Unservable("their heads are mixed with each other");
  attention.forget_unused_cells(cache);
}

void BatchFollower::describe(const ggml::Host& host, CellCache& cache,
                             std::span<const LayerNode> nodes,
                             std::span<ggml::Tensor* const> piece) {
  model_.resize(cache.layers());
  refusals_.resize(cache.layers());
  const bool seen_before = std::any_of(model_.begin(), model_.end(), has_shape);
  RopeMeter meter(host);
  for (const LayerNode& node : nodes) try {
      if (refusals_[node.layer].empty()) describe_node(host, cache, node, piece, meter);
    } catch (const Unservable& refusal) {
      refusals_[node.layer] = refusal.what();
      model_[node.layer] = {};
      if (std::count(refusals_.begin(), refusals_.end(), "") == 0) throw;
    }
  const auto write = std::find_if(nodes.begin(), nodes.end(), [&](const LayerNode& node) {
    return node.kind == LayerNode::kWrite && refusals_[node.layer].empty();
  });
  if (write == nodes.end() || !begins_batch(cache, member_of(write->node)->part)) return;
  const auto served = std::count_if(model_.begin(), model_.end(), has_shape);
  if (served == 0 || (!seen_before && served != std::count(refusals_.begin(), refusals_.end(), "")))
    return;
  try {
    cache.serve(model_);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    // ggml computes this batch from its own tensors.
  }
}

bool BatchFollower::begins_batch(const CellCache& cache, Part part) const {
  return written_.empty() || written_[part.layer][part.side] ||
         (cache.pages() != nullptr && cache.pages()->batch() == nullptr);
}

void BatchFollower::begin(CellCache& cache, std::span<const std::int64_t> cells, Wanted wanted) {
  if (piece_has_begun_) throw Unservable("one graph goes through them twice");
  std::vector<NewToken> tokens;
  for (std::size_t row = 0; row < cells.size(); ++row) {
    if (wanted.empty() || wanted[row] != 0)
      tokens.push_back({static_cast<Cell>(cells[row]), input_token(row, cells.size())});
  }
  cache.begin_batch(tokens);
  cells_.assign(cells.begin(), cells.end());
  written_.assign(cache.layers(), {cells.empty(), cells.empty()});
  masks_.clear();
}

void BatchFollower::write(CellCache& cache, const WriteNode& node) {
  if (begins_batch(cache, node.part())) {
    begin(cache, node.cells(), node.wanted());
  } else if (!std::equal(cells_.begin(), cells_.end(), node.cells().begin(), node.cells().end())) {
    throw Unservable("they are not all written alike");
  }
  written_[node.part().layer][node.part().side] = piece_has_begun_ = true;
}

MaskId BatchFollower::attend(const ggml::Host& host, CellCache& cache, const AttentionNode& node,
                             std::span<ggml::Tensor* const> nodes) {
  check_shape(model_[node.layer()], node);
  // A later layer that shares another's cache, or a draft model that reads its target's.
  if (cache.pages()->batch() == nullptr) begin(cache, {}, {});
  piece_has_begun_ = true;
  if (!written_[node.layer()][kKeys] ||
      !written_[node.layer()][node.shape().latent ? kKeys : kValues])
    throw Unservable("a layer attends before it is written");
  if (!masks_.contains(node.mask())) {
    node.forget_unused_cells(cache);
    const MaskId id = cache.pages()->batch()->add_mask(node.masks(host, nodes));
    masks_[node.mask()] = id;
  }
  return masks_[node.mask()];
}

void BatchFollower::fail(CellCache& cache) noexcept {
  if (cache.pages() != nullptr) cache.pages()->abandon_batch();
  written_.clear();
}

}  // namespace tightkv::llama
