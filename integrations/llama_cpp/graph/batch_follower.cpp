#include "graph/batch_follower.h"

#include <algorithm>
#include <new>
#include <utility>

#include "graph/inputs.h"
#include "graph/rope_meter.h"

namespace tightkv::llama {
namespace {

bool has_shape(const LayerDescription& layer) { return layer.shape.has_value(); }

void check_shape(const LayerDescription& layer, const AttentionNode& node) {
  if (layer.shape && layer.shape != node.shape())
    throw Unservable("a layer is attended with heads of two sizes");
}

}  // namespace

void BatchFollower::describe(const ggml::Host& host, CellCache& cache,
                             std::span<const WriteNode> writes,
                             std::span<const AttentionNode> attentions) {
  model_.resize(cache.layers());
  const bool seen_before = std::any_of(model_.begin(), model_.end(), has_shape);
  RopeMeter meter(host);
  for (const WriteNode& node : writes) {
    std::optional<Rope>& rope = model_[node.part().layer].rope;
    if (rope || node.part().side != kKeys || node.source().op != host.ops.rope) continue;
    if (std::optional<MeasuredRope> measured = meter.measure(node.source()))
      rope = std::move(measured->rope);
  }
  for (const AttentionNode& node : attentions) {
    check_shape(model_[node.layer()], node);
    model_[node.layer()].shape = node.shape();
  }
  if (writes.empty() || !begins_batch(cache, writes.front().part())) return;
  if (!seen_before && !std::all_of(model_.begin(), model_.end(), has_shape)) return;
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
  if (!written_[node.layer()][kKeys] || !written_[node.layer()][kValues])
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
