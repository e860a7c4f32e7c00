#include "graph/unfused.h"

#include <string_view>

#include "buffer/hooks.h"
#include "common/errors.h"

namespace tightkv::llama {

std::optional<UnfusedAttention> UnfusedAttention::ending_in(const ggml::Host& host,
                                                            ggml::Tensor& node) {
  if (node.op != host.ops.mul_mat || node.src[1]->op != host.ops.soft_max) return std::nullopt;
  UnfusedAttention found{node.src[1], node.src[1], &node, node.src[0], {}};
  for (; found.logits->op != host.ops.mul_mat; found.logits = found.logits->src[0]) {
    if (found.logits->src[0] == nullptr) return std::nullopt;
    found.between.push_back(found.logits);
  }
  if (member_of(found.logits->src[0]) == nullptr) return std::nullopt;
  // Values that lie by token, as a latent does, are transposed into a copy.
  if (member_of(found.values) == nullptr &&
      std::string_view(host.op_name(found.values->op)) == "CONT") {
    found.between.push_back(node.src[0]);
    found.values = found.values->src[0];
  }
  return found;
}

ggml::AttentionParams UnfusedAttention::params(const ggml::Host& host) const {
  const auto [scale, max_bias] = ggml::params_of<ggml::SoftMaxParams>(*soft_max);
  ggml::AttentionParams params{scale, max_bias, 0, 0, 0};
  // From the last to the first. A cap is all the factors after its tanh.
  for (const ggml::Tensor* node = soft_max->src[0]; node != logits; node = node->src[0]) {
    const std::string_view op = host.op_desc(node);
    const auto [factor, bias] = ggml::params_of<ggml::ScaleParams>(*node);
    if (op == "SCALE" && bias == 0) {
      params.scale *= factor;
    } else if (op == "TANH" && params.softcap == 0 && params.scale > 0) {
      params.softcap = params.scale;
    } else {
      throw Unservable(detail::message("the model applies ", op, " to their logits"));
    }
  }
  return params;
}

}  // namespace tightkv::llama
