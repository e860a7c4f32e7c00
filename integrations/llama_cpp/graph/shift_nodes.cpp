#include "graph/shift_nodes.h"

#include <algorithm>
#include <utility>

#include "buffer/hooks.h"
#include "graph/rope_meter.h"

namespace tightkv::llama {
namespace {

/// One layer's shift, from the node that writes the keys back to the one that reads them.
struct Chain {
  Chain(const ggml::Host& host, ggml::Tensor& last) : nodes{&last} {
    for (ggml::Tensor* node = &last;; nodes.push_back(node)) {
      const int size = hadamard_size(host, *node);
      if (size != 0) {
        mixed[rope != nullptr ? 1 : 0] = size;
      } else if (node->op == host.ops.rope && rope == nullptr) {
        rope = node;
      } else if (node->op != host.ops.copy) {
        return;
      }
      const ggml::Tensor& source = *node->src[size != 0 ? 1 : 0];
      if (member_of(&source) != nullptr) {
        keys = &source;
        return;
      }
      node = &unviewed(host, source);
    }
  }

  std::vector<ggml::Tensor*> nodes;
  const ggml::Tensor* rope = nullptr;
  const ggml::Tensor* keys = nullptr;  // Null if it does anything else.
  std::array<int, 2> mixed{};          // After the rope, and before it.
};

/// How many of the rope's channels come before the pages' keys, if the chain turns those in every
/// head and cell, and puts them back where they were.
std::optional<std::int64_t> channels_before_keys(const CellCache& cache, const Chain& chain) {
  const ggml::Tensor& written = *chain.nodes.front();
  const CacheBuffer::Member& member = *member_of(&written);
  if (chain.keys == nullptr || chain.rope == nullptr || member.part.side != kKeys ||
      chain.keys->data != written.data || chain.keys->nb != written.nb ||
      chain.keys->ne != written.ne)
    return std::nullopt;
  const LayerDescription& layer = cache.description_of(member.part.layer);
  const LayerShape& shape = *layer.shape;  // NOLINT(*-optional-access)
  const ggml::Tensor& root = *member.tensor;
  const ggml::Tensor& rope = *chain.rope;
  const std::int64_t latent = shape.latent ? shape.value_dim : 0;
  const std::int64_t dim = latent + shape.key_dim;
  const auto first = static_cast<std::int64_t>(
      written.data == root.data ? 0 : written.view_offs * root.ne[0] / root.nb[1]);
  const bool whole = written.ne == root.ne && rope.ne[0] == dim;
  const bool by_head = written.ne == rope.ne && written.nb[2] == root.nb[1] &&
                       written.nb[1] * shape.heads == root.nb[1];
  if (!(whole || by_head) || rope.ne[1] != shape.heads || rope.ne[2] != cache.cells().size() ||
      first > latent || first + rope.ne[0] > dim || first + rope.ne[0] <= latent ||
      chain.mixed != std::array{layer.mixed, layer.mixed} ||
      (layer.mixed != 0 && rope.ne[0] != dim))
    return std::nullopt;
  return latent - first;
}

}  // namespace

std::span<const std::int32_t> distances_of(const ggml::Host& host, const ggml::Tensor& node,
                                           Cell cells) {
  if (node.op != host.ops.rope) return {};
  const ggml::Tensor& positions = *node.src[ggml::kPositions];
  if (positions.op != host.ops.none || positions.type != ggml::kInt32 || positions.ne[0] != cells)
    return {};
  return {static_cast<const std::int32_t*>(positions.data), static_cast<std::size_t>(cells)};
}

std::optional<ShiftNodes> ShiftNodes::prepare(const ggml::Host& host, CellCache& cache,
                                              std::span<ggml::Tensor* const> nodes,
                                              std::span<ggml::Tensor* const> piece) {
  ShiftNodes prepared;
  std::span<const std::int32_t> by_cell;
  RopeMeter meter(host);
  std::vector<LayerShift> layers;
  for (ggml::Tensor* node : nodes) {
    if (member_of(node) == nullptr) continue;
    const Chain chain(host, *node);
    const std::optional<std::int64_t> skipped = channels_before_keys(cache, chain);
    if (!skipped) return std::nullopt;
    const std::span<const std::int32_t> own = distances_of(host, *chain.rope, cache.cells().size());
    if (own.empty() || (!by_cell.empty() && own.data() != by_cell.data())) return std::nullopt;
    by_cell = own;
    std::optional<MeasuredRope> measured = meter.measure(*chain.rope, *skipped);
    if (!measured) return std::nullopt;
    prepared.stretches_ = prepared.stretches_ || measured->stretch != 1;
    layers.push_back({member_of(node)->part.layer, std::move(measured->rope), measured->stretch});
    prepared.nodes_.insert(prepared.nodes_.end(), chain.nodes.begin(), chain.nodes.end());
  }
  const auto all_among = [](std::span<ggml::Tensor* const> some,
                            std::span<ggml::Tensor* const> all) {
    return std::all_of(some.begin(), some.end(), [&](const ggml::Tensor* node) {
      return std::find(all.begin(), all.end(), node) != all.end();
    });
  };
  if (layers.empty() || !all_among(nodes, prepared.nodes_) || !all_among(prepared.nodes_, piece))
    return std::nullopt;
  prepared.first_layer_ = layers.front().layer;
  prepared.by_cell_.assign(by_cell.begin(), by_cell.end());
  std::optional<KeyShift> shift = cache.prepare_shift(std::move(layers), by_cell);
  if (!shift) return std::nullopt;
  prepared.shift_ = std::move(*shift);
  return prepared;
}

void ShiftNodes::commit(CellCache& cache) noexcept {
  shift_.commit();
  cache.note_shift(by_cell_, first_layer_, stretches_);
}

}  // namespace tightkv::llama
