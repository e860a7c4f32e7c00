#include "round.h"

#include <algorithm>
#include <utility>

#include "attention_node.h"
#include "common/errors.h"
#include "report.h"

namespace tightkv::llama {
namespace {

// A round whose tokens do not stay in pages gives right answers, but slowly.
constexpr int kMostWastedRounds = 8;

std::vector<Cell> cells_of(const ggml::Tensor& node, const ggml::Host& host, Cell limit) {
  const ggml::Tensor& root = ggml::root_of(node);
  if (node.ne[0] != root.ne[0]) throw flash_attention_is_off();
  const ggml::Tensor& indices = *node.src[ggml::kRowIndices];
  std::vector<Cell> cells;
  if (ggml::root_of(indices).op == host.ops.none && indices.type == ggml::kInt64 &&
      host.nbytes(&indices) == sizeof(std::int64_t) * indices.ne[0] && node.view_offs == 0) {
    const auto* numbers = static_cast<const std::int64_t*>(indices.data);
    cells.assign(numbers, numbers + indices.ne[0]);
  }
  if (cells.empty() || std::any_of(cells.begin(), cells.end(),
                                   [&](Cell cell) { return cell < 0 || cell >= limit; })) {
    throw Unservable("they are written in an unknown way");
  }
  return cells;
}

}  // namespace

Unservable flash_attention_is_off() {
  return Unservable("flash attention is off", "pass -fa on, or flash_attn=True in Python");
}

void Rounds::begin(CellCache& cache) {
  if (attends_in_piece_) {
    throw Unservable("one graph goes through them twice");
  }
  cache.end_batch();
  const char* exposed_to = std::exchange(exposed_to_, nullptr);
  if (exposed_to != nullptr || (open_ && cache.settled_batches() == settled_before_)) {
    ++wasted_rounds_;
  } else if (open_) {
    wasted_rounds_ = 0;
  }
  if (wasted_rounds_ >= kMostWastedRounds && exposed_to != nullptr) {
    throw Unservable(detail::message("the model keeps applying ", exposed_to, " to them"));
  }
  if (wasted_rounds_ >= kMostWastedRounds) {
    throw Unservable("their attention does not run on the CPU", "pass -ngl 0 and --no-op-offload");
  }
  written_.clear();
  layers_written_.assign(cache.cells().layers(), false);
  attended_.clear();
  masks_.clear();
  settled_before_ = cache.settled_batches();
  open_ = true;
}

void Rounds::write(CellCache& cache, const ggml::Host& host, const ggml::Tensor& node, Part part) {
  std::vector<Cell> cells = cells_of(node, host, cache.cells().size());
  if (!open_ || written_.empty() || (part.side == kKeys && layers_written_[part.layer])) {
    begin(cache);
    cache.overwrite(cells);
    written_ = std::move(cells);
  } else if (cells != written_) {
    throw Unservable("they are not all written alike");
  }
  if (part.side == kKeys) layers_written_[part.layer] = true;
}

std::optional<MaskId> Rounds::attend(CellCache& cache, const ggml::Host& host,
                                     const AttentionNode& attention,
                                     std::span<ggml::Tensor* const> nodes) {
  cache.serve(attention.layer(), attention.shape());
  // A draft model may attend to its target's cache in rounds of its own, which write nothing.
  const bool settled = cache.settled_batches() != settled_before_;
  const bool repeats = std::count(attended_.begin(), attended_.end(), attention.node()) != 0;
  if (!open_ || repeats || (settled && !cache.planned())) begin(cache);
  if (cache.planned() && !masks_.contains(attention.mask())) {
    if (const auto mask = cache.add_mask(attention.masks(host, nodes))) {
      masks_[attention.mask()] = *mask;
    } else if (settled) {
      begin(cache);
    } else {
      throw Unservable("their masks differ");
    }
  }
  if (masks_.empty()) {
    masks_[attention.mask()] = MaskId::kPlanned;
    attention.forget_unused_cells(cache);
    const bool own_cells = std::ssize(written_) == attention.queries();
    cache.plan(attention.masks(host, nodes), own_cells ? written_ : std::span<const Cell>());
  }
  attended_.push_back(attention.node());
  if (!cache.planned()) {
    cache.stage_everything();
    return std::nullopt;
  }
  attends_in_piece_ = true;
  return masks_[attention.mask()];
}

void Rounds::expose(CellCache& cache, const char* op_name) {
  if (cache.settled_batches() != 0 && !std::exchange(told_of_exposure_, true)) {
    report({"llama.cpp applies ", op_name,
            " to its cache, so the tokens pass through float16 and are "
            "encoded again; formats below int8 lose a little each time"});
  }
  cache.stage_everything();
  exposed_to_ = op_name;
}

void Rounds::fail(CellCache& cache) noexcept {
  cache.abandon_batch();
  open_ = false;
}

}  // namespace tightkv::llama
