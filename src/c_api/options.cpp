#include "c_api/options.h"

#include "c_api/arguments.h"

namespace tightkv::detail {
namespace {

LayerOptions layer_options_of(const tkv_layer_options& given) {
  LayerOptions layer{.kv_heads = given.kv_heads,
                     .head_dim = given.head_dim,
                     .value_dim = unless_default(given.value_dim),
                     .format = format_of("format", given.format),
                     .sinks = unless_default(given.sinks),
                     .window = unless_default(given.window)};
  if (given.recent != TKV_DEFAULT) layer.recent = given.recent;
  if (given.value_format != TKV_DEFAULT) {
    layer.value_format = format_of("value_format", given.value_format);
  }
  if (given.rope_inv_freq != nullptr || given.rope_pairs != 0) {
    const auto inv_freq = span_of("rope_inv_freq", given.rope_inv_freq, given.rope_pairs);
    layer.rope = Rope{{inv_freq.begin(), inv_freq.end()}, given.rope_interleaved};
  }
  if (given.no_rope != 0) {
    if (layer.rope) refuse("a layer has both no_rope and rope_inv_freq; set one of them");
    layer.rope = Rope::none();
  }
  return layer;
}

std::optional<Policy> policy_of(const tkv_cache_options& given) {
  if (given.policy == nullptr) {
    if (given.policy_parameter_count != 0 || given.policy_share != TKV_DEFAULT) {
      refuse("policy is null, but policy_parameters or policy_share is set; name the policy");
    }
    return std::nullopt;
  }
  Policy policy{.name = given.policy, .share = share_of("policy_share", given.policy_share)};
  for (const tkv_policy_parameter& parameter :
       span_of("policy_parameters", given.policy_parameters, given.policy_parameter_count)) {
    policy.parameters[&required("a policy parameter's name", parameter.name)] = parameter.value;
  }
  return policy;
}

}  // namespace

CacheOptions cache_options_of(const tkv_cache_options* options) {
  const tkv_cache_options given = sized("options", options);
  if (given.max_bytes < TKV_DEFAULT) {
    refuse("max_bytes is ", given.max_bytes, "; pass 0 or more, or TKV_DEFAULT for no limit");
  }
  CacheOptions result{
      .dtype = dtype_of("options", given.dtype),
      .policy = policy_of(given),
      .budget = unless_default(given.budget),
      .shift_sinks = given.shift_sinks,
      .threads = unless_default(given.threads),
      .max_bytes = unless_default(given.max_bytes),
      .identity = given.identity == nullptr ? "" : given.identity,
      .allocator = {given.allocator.allocate, given.allocator.deallocate, given.allocator.context},
      .parallel_for = {given.parallel_for.run, given.parallel_for.context}};
  for_each_sized("layers", given.layers, given.layer_count, [&](const tkv_layer_options& layer) {
    result.layers.push_back(layer_options_of(layer));
  });
  return result;
}

AttendOptions attend_options_of(const tkv_attend_options* options) {
  if (options == nullptr) return {};
  const tkv_attend_options given = sized("options", options);
  return {.scale = unless_zero(given.scale),
          .softcap = unless_zero(given.softcap),
          .sink_logits = span_of("sink_logits", given.sink_logits),
          .lse = span_of("lse", given.lse, given.lse_count),
          .causal = given.non_causal == 0,
          .threads = given.threads == 0 ? std::nullopt : unless_default(given.threads),
          .chunk = unless_zero(given.chunk)};
}

}  // namespace tightkv::detail
