#include "store/slices.h"

#include <algorithm>

#include "common/errors.h"
#include "graph/unfused.h"
#include "store/contents.h"

namespace tightkv::llama {
namespace {

[[noreturn]] void refuse_to_slice(const ggml::Host& host, const ggml::Tensor& node) {
  throw Unservable(
      detail::message("its ", host.op_name(node.op), " cannot be computed for some tokens alone"));
}

bool writes_cache(const ggml::Tensor& node) {
  return what_is_in(ggml::root_of(node)) != Holds::kNothing;
}

}  // namespace

SlicePlan::SlicePlan(const ggml::Host& host, const Anatomy& graph, bool with_outputs)
    : host_(host), graph_(graph) {
  for (const ggml::Tensor* output : graph.outputs) {
    if (with_outputs) needed_[output] = kWhole;
  }
  std::unordered_set<const ggml::Tensor*> replaced;  // By the pages' attention.
  for (auto next = graph.nodes.rbegin(); next != graph.nodes.rend(); ++next) {
    ggml::Tensor& node = **next;
    if (!host.computes(node) || host.nelements(&node) == 0) continue;
    const auto needed = needed_.find(&node);
    if (writes_cache(node)) {
      steps_.push_back(plan_write(node));
    } else if (node.op == host.ops.attention && graph.carries_tokens(&node) &&
               is_served(*node.src[ggml::kK])) {
      // The pages take a layer's tokens as it attends, so it must, whether or not that is needed.
      if (needed != needed_.end() && needed->second != node.nb[2]) refuse_to_slice(host, node);
      need_tokens(node, *node.src[ggml::kQ], 1);
      need(node, node.src[ggml::kMask], kWhole);
      need(node, node.src[ggml::kSinks], kWhole);
      steps_.push_back({&node});
    } else if (const auto unfused = UnfusedAttention::ending_in(host, node);
               unfused && graph.carries_tokens(&node) && is_served(*unfused->logits->src[0])) {
      if (needed != needed_.end() && needed->second != node.nb[1]) refuse_to_slice(host, node);
      need_tokens(node, *unfused->logits->src[1], 1);
      need(node, unfused->soft_max->src[ggml::kLogitMask], kWhole);
      need(node, unfused->soft_max->src[ggml::kLogitSinks], kWhole);
      replaced.insert(unfused->logits);
      replaced.insert(unfused->between.begin(), unfused->between.end());
      steps_.push_back({&node});
    } else if (replaced.contains(&node)) {
      steps_.push_back({&node});
    } else if (needed != needed_.end()) {
      steps_.push_back(needed->second == kWhole ? plan_whole(node)
                                                : plan_sliced(node, needed->second));
    }
  }
}

/// Nothing unless every number at one token's indices lies within that token's `stride` bytes,
/// counted from `offset` before the tensor. The same may repeat after all the tokens.
std::optional<SlicePlan::TokenAxis> SlicePlan::token_axis(const ggml::Tensor& tensor,
                                                          std::size_t stride,
                                                          std::size_t offset) const {
  const std::int64_t tokens = graph_.tokens;
  for (int axis = 0; axis < 4; ++axis) {
    const bool in_streams = axis < 3 && tensor.ne[3] > 1 &&
                            tensor.ne[axis] * tensor.ne[3] == tokens &&
                            tensor.nb[3] == tensor.ne[axis] * tensor.nb[axis];
    const TokenAxis found{axis, in_streams ? 1 : tensor.ne[axis] / tokens,
                          in_streams ? tensor.ne[3] : 1};
    if ((!in_streams && tensor.ne[axis] % tokens != 0) ||
        tensor.nb[axis] * found.per_token != stride)
      continue;
    std::size_t last = offset % (stride * tokens) + (found.per_token - 1) * tensor.nb[axis];
    for (int other = 0; other < (in_streams ? 3 : 4); ++other) {
      if (other != axis && tensor.nb[other] % (stride * tokens) != 0)
        last += (tensor.ne[other] - 1) * tensor.nb[other];
    }
    if (last < stride) return found;
  }
  return std::nullopt;
}

void SlicePlan::need(const ggml::Tensor& reader, const ggml::Tensor* view, std::size_t stride) {
  const ggml::Tensor* result = viewed(host_, view);
  if (result == nullptr || result == &reader || !host_.computes(*result) || writes_cache(*result))
    return;
  if (!graph_.carries_tokens(result)) return void(needed_[result] = kWhole);
  const auto offset = static_cast<std::size_t>(static_cast<std::byte*>(view->data) -
                                               static_cast<std::byte*>(result->data));
  if (stride == kWhole || !token_axis(*view, stride, offset) ||
      needed_.try_emplace(result, stride).first->second != stride)
    refuse_to_slice(host_, reader);
}

void SlicePlan::need_tokens(const ggml::Tensor& reader, const ggml::Tensor& view, int axis) {
  const std::int64_t per_token = std::max<std::int64_t>(view.ne[axis] / graph_.tokens, 1);
  const std::size_t stride = view.nb[axis] * per_token;
  if (graph_.carries_tokens(viewed(host_, &view))) {
    const std::optional<TokenAxis> found = token_axis(view, stride, 0);
    if (!found || found->axis != axis) refuse_to_slice(host_, reader);
  }
  need(reader, &view, stride);
}

SlicePlan::Step SlicePlan::plan_write(ggml::Tensor& node) {
  const ggml::Tensor& rows = *node.src[ggml::kNewRows];
  if (rows.ne[1] % graph_.tokens != 0 || rows.ne[2] * rows.ne[3] != 1) refuse_to_slice(host_, node);
  need_tokens(node, rows, 1);
  if (is_served(node)) return {&node};
  SliceRule rule;
  rule.sources.fill(kWholeSource);
  rule.sources[ggml::kNewRows][1] = rule.sources[ggml::kRowIndices][0] = 1;
  return {&node, rule, {1, rows.ne[1] / graph_.tokens}};
}

SlicePlan::Step SlicePlan::plan_whole(ggml::Tensor& node) {
  const bool picks =
      node.op == host_.ops.get_rows &&
      std::count(graph_.picks.begin(), graph_.picks.end(), viewed(host_, node.src[1])) != 0;
  for (const ggml::Tensor* source : node.src) {
    if (picks && source == node.src[0] && graph_.carries_tokens(viewed(host_, source))) {
      if (source->ne[1] != graph_.tokens) refuse_to_slice(host_, node);
      need_tokens(node, *source, 1);
    } else {
      need(node, source, kWhole);
    }
  }
  return {&node};
}

SlicePlan::Step SlicePlan::plan_sliced(ggml::Tensor& node, std::size_t stride) {
  const std::optional<TokenAxis> tokens = token_axis(node, stride, 0);
  const std::optional<SliceRule> rule =
      tokens ? slice_rule(host_, node, tokens->axis) : std::nullopt;
  if (!tokens || !rule || (tokens->streams != 1 && node.op != host_.ops.attention))
    refuse_to_slice(host_, node);
  for (std::size_t i = 0; i < node.src.size(); ++i) {
    if (node.src[i] == nullptr) continue;
    const AxisMap& map = rule->sources[i];
    const auto axis =
        static_cast<int>(std::find(map.begin(), map.end(), tokens->axis) - map.begin());
    if (axis == 4) {
      need(node, node.src[i], kWhole);
    } else {
      if (rule->reshapes && node.src[i]->ne[axis] % graph_.tokens != 0)
        refuse_to_slice(host_, node);
      if (node.src[i] != &node) need_tokens(node, *node.src[i], axis);
    }
  }
  return {&node, rule, *tokens};
}

SlicedGraph::SlicedGraph(const SlicePlan& plan, Wanted wanted) : plan_(plan) {
  std::vector<Range> ranges;
  for (std::int64_t row = 0; row < std::ssize(wanted); ++row) {
    if (wanted[row] == 0) continue;
    if (ranges.empty() || ranges.back().start + ranges.back().size != row)
      ranges.push_back({row, 0});
    ++ranges.back().size;
  }
  for (std::size_t left = plan.steps_.size(); left-- > 0;) {
    const SlicePlan::Step& step = plan.steps_[left];
    if (!step.rule) nodes_.push_back(step.node);
    for (std::size_t i = 0; step.rule && i < ranges.size(); ++i) add_tokens(step, ranges[i]);
  }
  const ggml::Host& host = plan.host_;
  context_ = host.context(2 * host.graph_overhead_custom(nodes_.size(), false));
  graph_ = host.new_graph_custom(context_.get(), nodes_.size(), false);
  for (ggml::Tensor* node : nodes_) host.graph_add_node(graph_, node);
}

SlicedGraph::Box SlicedGraph::box_of(const ggml::Tensor& tensor) {
  return {{{0, tensor.ne[0]}, {0, tensor.ne[1]}, {0, tensor.ne[2]}, {0, tensor.ne[3]}}};
}

ggml::Tensor* SlicedGraph::slice(ggml::Tensor& tensor, const Box& box) {
  if (std::equal(box.begin(), box.end(), tensor.ne.begin(), tensor.ne.end(),
                 [](const Range& range, std::int64_t size) { return range.size == size; }))
    return &tensor;
  ggml::Tensor& part = tensors_.emplace_back(tensor);
  for (int axis = 0; axis < 4; ++axis) {
    part.data = static_cast<std::byte*>(part.data) + box[axis].start * tensor.nb[axis];
    part.ne[axis] = box[axis].size;
    // So that it counts as contiguous if it is.
    if (axis > 1 && part.ne[axis] == 1 &&
        tensor.nb[axis] == tensor.nb[axis - 1] * tensor.ne[axis - 1])
      part.nb[axis] = part.nb[axis - 1] * part.ne[axis - 1];
  }
  return &part;
}

/// M-RoPE has several sections, each with a position for every token.
ggml::Tensor* SlicedGraph::slice_of_positions(const ggml::Tensor& rope, Range tokens) {
  const ggml::Tensor& all = *rope.src[ggml::kPositions];
  if (!is_input(plan_.host_, *viewed(plan_.host_, &all))) refuse_to_slice(plan_.host_, rope);
  std::vector<std::int32_t>& own = positions_.emplace_back();
  for (std::int64_t section = 0; section < all.ne[0]; section += rope.ne[2]) {
    const std::int32_t* first = static_cast<const std::int32_t*>(all.data) + section + tokens.start;
    own.insert(own.end(), first, first + tokens.size);
  }
  ggml::Tensor& part = tensors_.emplace_back(all);
  part.data = own.data();
  part.ne[0] = std::ssize(own);
  return &part;
}

void SlicedGraph::add_tokens(const SlicePlan::Step& step, Range tokens) {
  const auto [axis, per_token, streams] = step.tokens;
  Box box = box_of(writes_cache(*step.node) ? *step.node->src[ggml::kNewRows] : *step.node);
  const std::int64_t in_stream = plan_.graph_.tokens / streams;
  for (std::int64_t first = tokens.start, stop = first + tokens.size; first < stop;) {
    const std::int64_t count = std::min(stop - first, in_stream - first % in_stream);
    box[axis] = {first % in_stream * per_token, count * per_token};
    if (streams != 1) box[3] = {first / in_stream, 1};
    first += count;
    if (!step.rule->by_outer_index) {
      add_box(step, box);
      continue;
    }
    const auto& sizes = step.node->ne;
    for (std::int64_t outer = 0; outer < (axis < 2 ? sizes[2] : 1) * (axis < 3 ? sizes[3] : 1);
         ++outer) {
      if (axis < 2) box[2] = {outer % sizes[2], 1};
      if (axis < 3) box[3] = {axis < 2 ? outer / sizes[2] : outer, 1};
      add_box(step, box);
    }
  }
}

void SlicedGraph::add_box(const SlicePlan::Step& step, const Box& box) {
  ggml::Tensor& whole = *step.node;
  ggml::Tensor& node = tensors_.emplace_back(writes_cache(whole) ? whole : *slice(whole, box));
  for (std::size_t i = 0; i < whole.src.size(); ++i) {
    if (whole.src[i] == nullptr) continue;
    Box part = box_of(*whole.src[i]);
    for (int axis = 0; axis < 4; ++axis) {
      const int followed = step.rule->sources[i][axis];
      if (followed == kWholeAxis) continue;
      const auto scaled = [&](std::int64_t index) {
        return step.rule->reshapes ? index * whole.src[i]->ne[axis] / whole.ne[followed] : index;
      };
      part[axis] = {scaled(box[followed].start), scaled(box[followed].size)};
    }
    const bool has_positions = whole.op == plan_.host_.ops.rope && i == ggml::kPositions;
    node.src[i] = has_positions ? slice_of_positions(whole, box[2]) : slice(*whole.src[i], part);
  }
  nodes_.push_back(&node);
}

}  // namespace tightkv::llama
