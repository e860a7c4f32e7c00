#include "graph/write_node.h"

#include <algorithm>

#include "buffer/hooks.h"

namespace tightkv::llama {

Unservable flash_attention_is_off() {
  return Unservable("flash attention is off", "pass -fa on, or flash_attn=True in Python");
}

WriteNode::WriteNode(const ggml::Host& host, const ggml::Tensor& node, Cell cells_in_cache,
                     Wanted wanted)
    : part_(member_of(&node)->part),
      source_(&ggml::root_of(*node.src[ggml::kNewRows])),
      wanted_(wanted) {
  if (node.ne[0] != ggml::root_of(node).ne[0]) throw flash_attention_is_off();
  const ggml::Tensor& rows = *node.src[ggml::kNewRows];
  const ggml::Tensor& indices = *node.src[ggml::kRowIndices];
  const std::size_t number_bytes =
      rows.type == ggml::kFloat32 ? sizeof(float) : sizeof(std::uint16_t);
  if (ggml::root_of(indices).op == host.ops.none && indices.type == ggml::kInt64 &&
      host.nbytes(&indices) == sizeof(std::int64_t) * rows.ne[1] && node.view_offs == 0 &&
      (rows.type == ggml::kFloat32 || rows.type == ggml::kFloat16) && rows.nb[0] == number_bytes &&
      rows.ne[2] * rows.ne[3] == 1) {
    cells_ = {static_cast<const std::int64_t*>(indices.data), static_cast<std::size_t>(rows.ne[1])};
  }
  const auto is_outside = [&](std::int64_t cell) { return cell < 0 || cell >= cells_in_cache; };
  if (cells_.empty() || std::any_of(cells_.begin(), cells_.end(), is_outside))
    throw Unservable("they are written in an unknown way");
  rows_ = {rows.data,
           rows.type == ggml::kFloat32 ? DType::kFloat32 : DType::kFloat16,
           {rows.ne[1], 1, rows.ne[0]},
           {static_cast<std::int64_t>(rows.nb[1] / number_bytes), 0, 1}};
}

void WriteNode::stage(CellCache& cache) const {
  cache.pages()->stage({cache.paged_layer(part_.layer), part_.side}, rows_, wanted_);
}

}  // namespace tightkv::llama
