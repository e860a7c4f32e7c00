#include "graph/write_node.h"

#include <algorithm>

#include "buffer/hooks.h"

namespace tightkv::llama {

WriteNode::WriteNode(const ggml::Host& host, const ggml::Tensor& node, Wanted wanted)
    : part_(member_of(&node)->part), wanted_(wanted) {
  const ggml::Tensor& root = ggml::root_of(node);
  const ggml::Tensor& rows = *node.src[ggml::kNewRows];
  const ggml::Tensor& indices = *node.src[ggml::kRowIndices];
  const std::size_t number_bytes =
      rows.type == ggml::kFloat32 ? sizeof(float) : sizeof(std::uint16_t);
  // Values that lie by channel are written as rows of one number.
  const bool by_channel = node.ne[0] == 1 && part_.side == kValues;
  const std::int64_t per_token = by_channel ? root.ne[0] : 1;
  if (ggml::root_of(indices).op == host.ops.none && indices.type == ggml::kInt64 &&
      host.nbytes(&indices) == sizeof(std::int64_t) * rows.ne[1] && node.view_offs == 0 &&
      (rows.type == ggml::kFloat32 || rows.type == ggml::kFloat16) && rows.nb[0] == number_bytes &&
      rows.ne[2] * rows.ne[3] == 1 && rows.ne[1] % per_token == 0 &&
      (by_channel ? rows.nb[1] == number_bytes : node.ne[0] == root.ne[0])) {
    const std::int64_t in_stream = root.ne[1];
    for (std::int64_t row = 0; row < rows.ne[1]; row += per_token) {
      const std::int64_t index = static_cast<const std::int64_t*>(indices.data)[row];
      cells_.push_back(index / (in_stream * per_token) * in_stream + index % in_stream);
    }
  }
  const auto is_outside = [&](std::int64_t cell) {
    return cell < 0 || cell >= root.ne[1] * root.ne[2];
  };
  if (cells_.empty() || std::any_of(cells_.begin(), cells_.end(), is_outside))
    throw Unservable("they are written in an unknown way");
  rows_ = {rows.data,
           rows.type == ggml::kFloat32 ? DType::kFloat32 : DType::kFloat16,
           {std::ssize(cells_), 1, root.ne[0]},
           {static_cast<std::int64_t>(rows.nb[1] / number_bytes) * per_token, 0, 1}};
}

void WriteNode::stage(CellCache& cache) const {
  cache.pages()->stage({cache.paged_layer(part_.layer), part_.side}, rows_, wanted_);
}

}  // namespace tightkv::llama
