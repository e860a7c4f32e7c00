#include "graph/shift_nodes.h"

#include <utility>

#include "buffer/hooks.h"
#include "graph/rope_meter.h"

namespace tightkv::llama {
namespace {

/// Whether the node is the first channels of every head of a layer's keys, which it changes in
/// place.
bool covers_all_keys(const CellCache& cache, const ggml::Tensor& node) {
  const CacheBuffer::Member* member = member_of(&node);
  if (member == nullptr || member->part.side != kKeys) return false;
  const LayerOptions& layer =
      cache.pages()->cache().options().layers[cache.paged_layer(member->part.layer)];
  const ggml::Tensor& source = *node.src[ggml::kUnturned];
  return node.view_offs == 0 && source.data == node.data && source.nb == node.nb &&
         node.ne[0] <= layer.head_dim && node.ne[1] == layer.kv_heads &&
         node.ne[2] == cache.cells().size() && node.nb[1] == layer.head_dim * node.nb[0] &&
         node.nb[2] == member->tensor->nb[1];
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
                                              std::span<ggml::Tensor* const> nodes) {
  const std::span<const std::int32_t> by_cell =
      distances_of(host, *nodes.front(), cache.cells().size());
  if (by_cell.empty()) return std::nullopt;
  RopeMeter meter(host);
  std::vector<LayerShift> layers;
  for (const ggml::Tensor* node : nodes) {
    if (distances_of(host, *node, cache.cells().size()).data() != by_cell.data() ||
        !covers_all_keys(cache, *node))
      return std::nullopt;
    std::optional<MeasuredRope> measured = meter.measure(*node);
    if (!measured) return std::nullopt;
    layers.push_back({member_of(node)->part.layer, std::move(measured->rope), measured->stretch});
  }
  ShiftNodes prepared;
  prepared.first_layer_ = layers.front().layer;
  prepared.by_cell_.assign(by_cell.begin(), by_cell.end());
  std::optional<KeyShift> shift = cache.prepare_shift(std::move(layers), by_cell);
  if (!shift) return std::nullopt;
  prepared.shift_ = std::move(*shift);
  return prepared;
}

void ShiftNodes::commit(CellCache& cache) noexcept {
  shift_.commit();
  cache.note_shift(by_cell_, first_layer_);
}

}  // namespace tightkv::llama
