#include "shift_nodes.h"

#include <algorithm>
#include <cmath>

#include "cache_buffer.h"

namespace tightkv::llama {
namespace {

/// Whether the node turns the first channels of every head of a served layer's keys, in place.
bool turns_all_keys(const ggml::Host& host, const CellCache& cache, const ggml::Tensor& node) {
  const Takeover::Member* member = member_of(&node);
  if (node.op != host.ops.rope || member == nullptr || member->part.side != kKeys ||
      !cache.pools().serves(member->part.layer)) {
    return false;
  }
  const LayerShape& shape = cache.pools().shape(member->part.layer);
  const ggml::Tensor& source = *node.src[ggml::kUnturned];
  const ggml::Tensor& positions = *node.src[ggml::kPositions];
  return node.view_offs == 0 && source.data == node.data && source.nb == node.nb &&
         node.ne[0] <= shape.key_dim && node.ne[1] == shape.heads &&
         node.ne[2] == cache.cells().size() && node.nb[1] == shape.key_dim * node.nb[0] &&
         node.nb[2] == member->tensor->nb[1] && positions.op == host.ops.none &&
         positions.type == ggml::kInt32 && positions.ne[0] == node.ne[2];
}

/// [dim][dim]: what the node makes of each unit vector at position 1. Empty if ggml fails.
std::vector<float> measure(const ggml::Host& host, const ggml::Tensor& node,
                           const std::function<ggml::Status(ggml::Graph*)>& compute) {
  const std::int64_t dim = node.ne[0];
  const auto context = host.context(2 * sizeof(float) * dim * dim + (1 << 14));
  ggml::Tensor* units = host.new_tensor_3d(context.get(), ggml::kFloat32, dim, dim, 1);
  ggml::Tensor* turned = host.new_tensor_3d(context.get(), ggml::kFloat32, dim, dim, 1);
  ggml::Tensor* position = host.new_tensor_3d(context.get(), ggml::kInt32, 1, 1, 1);
  for (std::int64_t i = 0; i < dim * dim; ++i) {
    static_cast<float*>(units->data)[i] = i / dim == i % dim ? 1 : 0;
  }
  *static_cast<std::int32_t*>(position->data) = 1;
  turned->op = node.op;
  turned->op_params = node.op_params;
  turned->flags = node.flags;
  turned->src = node.src;
  turned->src[ggml::kUnturned] = units;
  turned->src[ggml::kPositions] = position;

  ggml::Graph* graph = host.new_graph_custom(context.get(), 1, false);
  host.graph_add_node(graph, turned);
  if (compute(graph) != ggml::kSuccess) return {};
  const auto* values = static_cast<const float*>(turned->data);
  return {values, values + dim * dim};
}

/// The rope that gives the matrix, if one does.
std::optional<Rope> rope_giving(std::vector<float> matrix, std::size_t dim) {
  if (matrix.empty()) return std::nullopt;
  const auto at = [&](std::size_t from, std::size_t to) -> float& {
    return matrix[from * dim + to];
  };
  std::size_t partner = 1;
  while (partner < dim && at(0, partner) == 0) ++partner;
  if (2 * partner > dim) return std::nullopt;
  Rope rope{.interleaved = partner == 1};
  for (std::size_t pair = 0; pair < (rope.interleaved ? dim / 2 : partner); ++pair) {
    const std::size_t x = rope.interleaved ? 2 * pair : pair;
    const std::size_t y = x + partner;
    const double angle = rope.inv_freq.emplace_back(std::atan2(double{at(x, y)}, double{at(x, x)}));
    // What is left is the identity, if the matrix was this rotation.
    at(x, x) += static_cast<float>(1 - std::cos(angle));
    at(y, y) += static_cast<float>(1 - std::cos(angle));
    at(x, y) -= static_cast<float>(std::sin(angle));
    at(y, x) += static_cast<float>(std::sin(angle));
  }
  for (std::size_t i = 0; i < dim; ++i) at(i, i) -= 1;
  const auto negligible = [](float value) { return std::abs(value) < 1e-5F; };
  return std::all_of(matrix.begin(), matrix.end(), negligible) ? std::optional(rope) : std::nullopt;
}

}  // namespace

std::optional<ShiftNodes> ShiftNodes::parse(
    const ggml::Host& host, const CellCache& cache, std::span<ggml::Tensor* const> nodes,
    const std::function<ggml::Status(ggml::Graph*)>& compute) {
  ShiftNodes parsed;
  const ggml::Tensor* positions = nodes.front()->src[ggml::kPositions];
  for (const ggml::Tensor* node : nodes) {
    if (!turns_all_keys(host, cache, *node) || node->src[ggml::kPositions] != positions) return {};
    std::optional<Rope> rope = rope_giving(measure(host, *node, compute), node->ne[0]);
    if (!rope) return {};
    parsed.layers_.push_back({member_of(node)->part.layer, std::move(*rope)});
  }
  const auto* numbers = static_cast<const std::int32_t*>(positions->data);
  parsed.positions_.assign(numbers, numbers + cache.cells().size());
  return parsed.shift().fits(cache.pools()) ? std::optional(std::move(parsed)) : std::nullopt;
}

}  // namespace tightkv::llama
