#include "graph/attention_node.h"

#include <algorithm>
#include <cstring>

#include "buffer/hooks.h"

namespace tightkv::llama {
namespace {

void expect(bool holds, const char* otherwise) {
  if (!holds) throw Unservable(otherwise);
}

/// [dim, cells, heads, streams], from the start of a stream, over rows of so many heads.
bool has_rows(const ggml::Tensor& view) {
  const ggml::Tensor& root = ggml::root_of(view);
  return view.type == root.type && view.nb[0] == root.nb[0] && view.nb[1] == root.nb[1] &&
         (view.ne[2] == 1 || view.nb[2] * view.ne[2] == root.nb[1]) &&
         (view.ne[3] == 1 || view.nb[3] == root.nb[2]) && view.view_offs % root.nb[2] == 0;
}

bool has_whole_rows(const ggml::Tensor& view) {
  return has_rows(view) && view.ne[0] * view.ne[2] == ggml::root_of(view).ne[0];
}

/// The same, of a tensor that is [streams][channels][cells], and may have more channels.
bool has_channels(const ggml::Tensor& view) {
  const ggml::Tensor& root = ggml::root_of(view);
  return view.type == ggml::kFloat16 && view.nb[1] == root.nb[0] &&
         view.nb[0] == root.ne[1] * root.nb[0] && view.ne[0] * view.ne[2] <= root.ne[0] &&
         (view.ne[2] == 1 || view.nb[2] == view.ne[0] * view.nb[0]) &&
         (view.ne[3] == 1 || view.nb[3] == root.nb[2]) && view.view_offs % root.nb[2] == 0;
}

std::size_t stream_of(const ggml::Tensor& view) {
  return view.view_offs / ggml::root_of(view).nb[2];
}

Cell first_cell_of(const ggml::Tensor& keys, std::int64_t stream) {
  return static_cast<Cell>((stream_of(keys) + stream) * ggml::root_of(keys).ne[1]);
}

template <class Values>
bool all_zero(const Values& values, std::size_t from) {
  return std::all_of(values.begin() + from, values.end(), [](const auto& value) { return !value; });
}

/// What holds a tensor's values before the graph runs. Some releases cast the mask in the graph.
const ggml::Tensor& before_computing(const ggml::Tensor& tensor, const ggml::Host& host,
                                     std::span<ggml::Tensor* const> nodes) {
  const ggml::Tensor& root = ggml::root_of(tensor);
  if (root.op == host.ops.none || std::find(nodes.begin(), nodes.end(), &root) == nodes.end()) {
    return tensor;
  }
  const ggml::Tensor* source = tensor.src[0];
  expect(tensor.op == host.ops.copy && source->op == host.ops.none && source->ne == tensor.ne,
         "the model computes its attention mask");
  return *source;
}

}  // namespace

AttentionNode::AttentionNode(const ggml::Tensor& node, Wanted wanted) {
  expect(all_zero(node.op_params, sizeof(ggml::AttentionParams) / sizeof(std::int32_t)) &&
             all_zero(node.src, ggml::kAttentionSources),
         "their attention has an option that tightkv does not know");
  std::copy_n(node.src.begin(), sources_.size(), sources_.begin());
  read(node, ggml::params_of<ggml::AttentionParams>(node), wanted);
}

AttentionNode::AttentionNode(const ggml::Host& host, const UnfusedAttention& nodes, Wanted wanted) {
  expect(all_zero(nodes.soft_max->op_params, sizeof(ggml::SoftMaxParams) / sizeof(std::int32_t)) &&
             all_zero(nodes.soft_max->src, ggml::kLogitSinks + 1),
         "their attention has an option that tightkv does not know");
  ggml::Tensor values = *nodes.values;
  std::swap(values.ne[0], values.ne[1]);
  std::swap(values.nb[0], values.nb[1]);
  sources_ = {nodes.logits->src[1], nodes.logits->src[0], &values,
              nodes.soft_max->src[ggml::kLogitMask], nodes.soft_max->src[ggml::kLogitSinks]};
  read(*nodes.result, nodes.params(host), wanted);
  sources_[ggml::kV] = nullptr;
}

void AttentionNode::read(const ggml::Tensor& node, const ggml::AttentionParams& params,
                         Wanted wanted) {
  const ggml::Tensor& q = *sources_[ggml::kQ];
  const ggml::Tensor& k = *sources_[ggml::kK];
  const ggml::Tensor& v = *sources_[ggml::kV];
  if (params.max_bias != 0) throw Unservable("they use ALiBi", "use a model with rotary positions");

  const CacheBuffer::Member* keys = member_of(&k);
  const CacheBuffer::Member* values = member_of(&v);
  constexpr const char* kUnknownLayout = "their attention reads the cache in an unknown layout";
  expect(keys != nullptr && values != nullptr && keys->owner == values->owner &&
             keys->part.side == kKeys && has_whole_rows(k) && k.ne[2] == v.ne[2] &&
             stream_of(k) == stream_of(v),
         kUnknownLayout);
  const bool latent = keys->owner->is_latent();
  const bool by_channel = !latent && has_channels(v);
  expect(latent
             ? values == keys && has_rows(v) && k.ne[2] == 1 && v.ne[0] < k.ne[0]
             : values->part == Part{keys->part.layer, kValues} && (by_channel || has_whole_rows(v)),
         kUnknownLayout);
  layer_ = keys->part.layer;
  shape_ = {static_cast<int>(k.ne[2]), static_cast<int>(k.ne[0] - (latent ? v.ne[0] : 0)),
            static_cast<int>(v.ne[0]), latent, by_channel};

  // q is [dim, tokens, heads, streams].
  const std::size_t query_bytes = q.ne[1] == 1 ? q.nb[3] : q.nb[1];
  expect(q.type == ggml::kFloat32 && node.type == ggml::kFloat32 && q.nb[0] == sizeof(float) &&
             (q.ne[3] == 1 || q.nb[3] == q.ne[1] * query_bytes) &&
             (k.ne[3] == q.ne[3] || k.ne[3] == 1),
         "their queries have an unknown layout");
  // Layers that write no cache may have only the queries of the outputs.
  if (std::ssize(wanted) == q.ne[1] * q.ne[3]) wanted_ = wanted;
  const auto floats = [](std::size_t bytes) {
    return static_cast<std::int64_t>(bytes / sizeof(float));
  };
  const std::int64_t queries = q.ne[1] * q.ne[3];
  q_ = {q.data,
        DType::kFloat32,
        {queries, q.ne[2], q.ne[0]},
        {floats(query_bytes), floats(q.nb[2]), 1}};

  expect(mask() != nullptr && mask()->ne[2] == 1,
         "their attention has no mask, or one for each head");
  options_.scale = params.scale;
  if (params.softcap != 0) options_.softcap = params.softcap;
  if (const ggml::Tensor* sinks = sources_[ggml::kSinks]) {
    options_.sink_logits = {static_cast<const float*>(sinks->data),
                            static_cast<std::size_t>(q.ne[2])};
  }
}

std::vector<Mask> AttentionNode::masks(const ggml::Host& host,
                                       std::span<ggml::Tensor* const> nodes) const {
  const ggml::Tensor& q = *sources_[ggml::kQ];
  const ggml::Tensor& k = *sources_[ggml::kK];
  const ggml::Tensor& all = before_computing(*mask(), host, nodes);
  const ggml::Tensor* lists = sources_[ggml::kCellLists];
  expect(all.type == ggml::kFloat16 || all.type == ggml::kFloat32,
         "their mask has an unknown type");
  expect(lists == nullptr ? all.ne[0] == k.ne[1]
                          : lists->op == host.ops.none && lists->type == ggml::kInt32 &&
                                lists->ne[0] == all.ne[0] && lists->ne[1] == q.ne[3],
         "the model computes which tokens it attends to");
  std::vector<Mask> masks = masks_of(all, k, lists, q.ne[1], q.ne[3]);
  for (std::size_t slice = 0; slice < masks.size() && !wanted_.empty(); ++slice)
    masks[slice].wanted = wanted_.data() + slice * q.ne[1];
  return masks;
}

void AttentionNode::forget_unused_cells(CellCache& cache) const {
  const ggml::Tensor& k = *sources_[ggml::kK];
  for (std::int64_t stream = 0; stream < k.ne[3]; ++stream) {
    cache.drop_unused(first_cell_of(k, stream) + static_cast<Cell>(k.ne[1]),
                      first_cell_of(k, stream + 1));
  }
}

void AttentionNode::attend(CellCache& cache, MaskId mask_id, int threads, float* out) const {
  AttendOptions options = options_;
  options.threads = threads;
  cache.pages()->batch()->attend(
      cache.paged_layer(layer_), mask_id, q_,
      MutableTensor::contiguous(out, DType::kFloat32, q_.shape[0], q_.shape[1], shape_.value_dim),
      options);
}

void AttentionNode::copy_by_head(const float* from, ggml::Tensor& result) const {
  for (std::int64_t query = 0; query < q_.shape[0]; ++query) {
    std::byte* to = static_cast<std::byte*>(result.data) + query / result.ne[1] * result.nb[3] +
                    query % result.ne[1] * result.nb[1];
    for (std::int64_t head = 0; head < q_.shape[1]; ++head, from += shape_.value_dim)
      std::memcpy(to + head * result.nb[2], from, sizeof(float) * shape_.value_dim);
  }
}

std::vector<Mask> masks_of(const ggml::Tensor& mask, const ggml::Tensor& keys,
                           const ggml::Tensor* lists, std::int64_t queries, std::int64_t slices) {
  const auto at = [](const ggml::Tensor& tensor, std::size_t offset) {
    return static_cast<const std::byte*>(tensor.data) + offset;
  };
  std::vector<Mask> masks;
  for (std::int64_t slice = 0; slice < slices; ++slice) {
    masks.push_back({
        .data = at(mask, slice % mask.ne[3] * mask.nb[3]),
        .dtype = mask.type == ggml::kFloat16 ? DType::kFloat16 : DType::kFloat32,
        .row_bytes = mask.nb[1],
        .queries = static_cast<int>(queries),
        .columns = static_cast<int>(mask.ne[0]),
        .first_cell = first_cell_of(keys, slice % keys.ne[3]),
        .cells = lists != nullptr ? reinterpret_cast<const Cell*>(at(*lists, slice * lists->nb[1]))
                                  : nullptr,
    });
  }
  return masks;
}

}  // namespace tightkv::llama
