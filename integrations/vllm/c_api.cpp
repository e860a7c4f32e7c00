#include <vector>

#include "c_api/guard.h"
#include "ops/c_arguments.h"

using namespace tightkv;
using namespace tightkv::detail;

namespace {

std::vector<ops::MutableArray> arrays_of(std::string_view name, const tkv_array* arrays,
                                         std::size_t count) {
  std::vector<ops::MutableArray> result;
  for (const tkv_array& array : span_of(name, arrays, count)) {
    result.push_back(array_of(name, &array));
  }
  return result;
}

ops::PagedAttentionOptions options_of(const tkv_paged_attention_options* options) {
  if (options == nullptr) return {};
  const tkv_paged_attention_options& given = sized("options", options);
  return {.kv_cache_dtype = &required("kv_cache_dtype", given.kv_cache_dtype),
          .k_scale = optional_array_of("k_scale", given.k_scale),
          .v_scale = optional_array_of("v_scale", given.v_scale),
          .scale = unless_zero(given.scale),
          .softcap = unless_zero(given.softcap),
          .window = unless_default(given.window),
          .causal = given.causal,
          .sink_logits = span_of("sink_logits", given.sink_logits),
          .lse = optional_array_of("lse", given.lse)};
}

}  // namespace

tkv_status tkv_reshape_and_cache_flash(const tkv_array* key, const tkv_array* value,
                                       const tkv_array* key_cache, const tkv_array* value_cache,
                                       const tkv_array* slot_mapping, const char* kv_cache_dtype,
                                       const tkv_array* k_scale, const tkv_array* v_scale,
                                       const tkv_threads* threads) {
  return guard([&] {
    ops::reshape_and_cache_flash(
        array_of("key", key), array_of("value", value), array_of("key_cache", key_cache),
        array_of("value_cache", value_cache), array_of("slot_mapping", slot_mapping),
        &required("kv_cache_dtype", kv_cache_dtype), array_of("k_scale", k_scale),
        array_of("v_scale", v_scale), threads_of(threads));
  });
}

tkv_status tkv_paged_attention(const tkv_array* query, const tkv_array* key_cache,
                               const tkv_array* value_cache, const tkv_array* cu_seqlens_q,
                               const tkv_array* seqused_k, const tkv_array* block_table,
                               const tkv_array* out, const tkv_paged_attention_options* options,
                               const tkv_threads* threads) {
  return guard([&] {
    ops::paged_attention(array_of("query", query), array_of("key_cache", key_cache),
                         array_of("value_cache", value_cache),
                         array_of("cu_seqlens_q", cu_seqlens_q), array_of("seqused_k", seqused_k),
                         array_of("block_table", block_table), array_of("out", out),
                         options_of(options), threads_of(threads));
  });
}

tkv_status tkv_merge_attn_states(const tkv_array* output, const tkv_array* output_lse,
                                 const tkv_array* prefix_output, const tkv_array* prefix_lse,
                                 const tkv_array* suffix_output, const tkv_array* suffix_lse,
                                 int64_t prefill_tokens_with_context, const float* output_scale,
                                 const tkv_threads* threads) {
  return guard([&] {
    ops::MergeOptions options{unless_default(prefill_tokens_with_context)};
    if (output_scale != nullptr) options.output_scale = *output_scale;
    ops::merge_attn_states(array_of("output", output), optional_array_of("output_lse", output_lse),
                           array_of("prefix_output", prefix_output),
                           array_of("prefix_lse", prefix_lse),
                           array_of("suffix_output", suffix_output),
                           array_of("suffix_lse", suffix_lse), options, threads_of(threads));
  });
}

tkv_status tkv_copy_blocks(const tkv_array* key_caches, const tkv_array* value_caches,
                           size_t layers, const tkv_array* block_mapping,
                           const tkv_threads* threads) {
  return guard([&] {
    ops::copy_blocks(arrays_of("key_caches", key_caches, layers),
                     arrays_of("value_caches", value_caches, layers),
                     array_of("block_mapping", block_mapping), threads_of(threads));
  });
}
