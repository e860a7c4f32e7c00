#include "store/slice_rules.h"

#include <algorithm>
#include <string_view>

namespace tightkv::llama {
namespace {

constexpr int kAll = kWholeAxis;

/// These compute each row of the result from the same row of their sources.
constexpr auto kOpsByRow = std::to_array<std::string_view>(
    {"ARGSORT",    "CLAMP", "CONCAT", "COS",      "FILL",  "GLU",      "L2_NORM",
     "LEAKY_RELU", "LOG",   "MEAN",   "NORM",     "PAD",   "RMS_NORM", "SCALE",
     "SIN",        "SQR",   "SQRT",   "SUM_ROWS", "TOP_K", "UNARY"});

/// So do these, whose sources may also have one row for all.
constexpr auto kOpsThatRepeat =
    std::to_array<std::string_view>({"ADD", "DIV", "MUL", "REPEAT", "SUB"});

int outermost_axis(const ggml::Tensor& tensor) {
  int axis = 3;
  while (axis > 0 && tensor.ne[axis] == 1) --axis;
  return axis;
}

SliceRule rule_with(std::initializer_list<AxisMap> sources) {
  SliceRule rule;
  rule.sources.fill(kWholeSource);
  std::copy(sources.begin(), sources.end(), rule.sources.begin());
  return rule;
}

std::optional<SliceRule> by_row(const ggml::Tensor& node, int axis, bool repeats) {
  SliceRule rule = rule_with({});
  rule.by_outer_index = true;
  for (std::size_t i = 0; i < node.src.size(); ++i) {
    for (int each = axis; node.src[i] != nullptr && each < 4; ++each) {
      if (node.src[i]->ne[each] == node.ne[each]) {
        rule.sources[i][each] = each;
      } else if (!repeats || node.src[i]->ne[each] != 1) {
        return std::nullopt;
      }
    }
  }
  return rule;
}

std::optional<SliceRule> of_copy(const ggml::Tensor& node, int axis) {
  // A copy into part of another result changes what that one's readers see.
  if (node.view_src != nullptr && node.view_src->src[0] != nullptr) return std::nullopt;
  SliceRule rule = rule_with({{0, 1, 2, 3}, {0, 1, 2, 3}});
  rule.by_outer_index = true;
  if (node.src[0]->ne == node.ne) return rule;
  if (axis != outermost_axis(node)) return std::nullopt;
  rule.sources[0] = kWholeSource;
  rule.sources[0][outermost_axis(*node.src[0])] = axis;
  rule.reshapes = true;
  return rule;
}

/// [cells, queries, heads], with a mask that may have more rows, and a sink for each head.
std::optional<SliceRule> of_soft_max(const ggml::Tensor& node, int axis) {
  if (node.src[1] == nullptr && node.src[2] == nullptr) return by_row(node, axis, false);
  if (axis != 1 || node.ne[3] != 1 || (node.src[1] != nullptr && node.src[1]->ne[2] != 1))
    return std::nullopt;
  SliceRule rule = rule_with({{kAll, 1, 2, kAll}, {kAll, 1, kAll, kAll}, {2, kAll, kAll, kAll}});
  // ALiBi's slope follows from a head's index.
  if (ggml::params_of<ggml::SoftMaxParams>(node).max_bias != 0) return std::nullopt;
  rule.by_outer_index = true;
  return rule;
}

}  // namespace

std::optional<SliceRule> slice_rule(const ggml::Host& host, const ggml::Tensor& node, int axis) {
  const std::string_view op = host.op_name(node.op);
  if (axis == 0) return std::nullopt;
  if (std::count(kOpsByRow.begin(), kOpsByRow.end(), op) != 0) return by_row(node, axis, false);
  if (std::count(kOpsThatRepeat.begin(), kOpsThatRepeat.end(), op) != 0)
    return by_row(node, axis, true);
  if (op == "CONT" || op == "CPY" || op == "DUP") return of_copy(node, axis);
  if (op == "SOFT_MAX") return of_soft_max(node, axis);
  if (op == "MUL_MAT" && (axis == 1 || node.src[0]->ne[axis] == 1))
    return rule_with({kWholeSource, {kAll, 1, 2, 3}});
  if (op == "GET_ROWS" && axis == 1) return rule_with({kWholeSource, {1, kAll, kAll, kAll}});
  if (axis != 2) return std::nullopt;
  constexpr AxisMap kSame{kAll, kAll, 2, kAll};
  constexpr AxisMap kExperts{kAll, 2, kAll, kAll};  // [chosen, tokens]
  if (op == "GET_ROWS") return rule_with({kSame, kExperts});
  if (op == "MUL_MAT_ID") return rule_with({kWholeSource, kSame, kExperts});
  if (op == "ADD_ID") return rule_with({kSame, kWholeSource, kExperts});
  if (op == "ROPE") return rule_with({kSame, {2, kAll, kAll, kAll}});
  if (op != "FLASH_ATTN_EXT") return std::nullopt;
  // The result is [dim, heads, queries, streams].
  const AxisMap cache{kAll, kAll, kAll, node.src[ggml::kK]->ne[3] == node.ne[3] ? 3 : kAll};
  const AxisMap mask{kAll, 2, kAll, node.src[ggml::kMask]->ne[3] == node.ne[3] ? 3 : kAll};
  return rule_with({{kAll, 2, kAll, 3}, cache, cache, mask, kWholeSource, {kAll, 3, kAll, kAll}});
}

}  // namespace tightkv::llama
