// The operations of ops.h, which describes them, for C. `threads`, and any argument that is
// optional there, may be null.
#pragma once

#include "tightkv/c_api.h"

#ifdef __cplusplus
extern "C" {
#endif

/// A tkv_dtype, or one of these.
typedef int32_t tkv_element;
enum {
  TKV_FLOAT8_E4M3 = 3,
  TKV_FLOAT8_E5M2 = 4,
  TKV_UINT8_ELEMENT = 5,
  TKV_INT8_ELEMENT = 6,
  TKV_INT32_ELEMENT = 7,
  TKV_INT64_ELEMENT = 8
};

/// A borrowed array of 0 to 4 axes. Strides count elements. Only outputs are written to.
typedef struct tkv_array {
  const void* data;
  tkv_element element;
  int32_t rank;
  int64_t shape[4];
  int64_t strides[4];
} tkv_array;

typedef struct tkv_threads {
  size_t size;
  int32_t count;
  tkv_parallel_for parallel_for;
} tkv_threads;

#define TKV_THREADS_INIT                             \
  {                                                  \
    sizeof(tkv_threads), TKV_DEFAULT, { NULL, NULL } \
  }

/// vLLM's paged write: token t goes to row `slot % page_size` of page `slot / page_size`.
TIGHTKV_API tkv_status tkv_reshape_and_cache_flash(
    const tkv_array* key, const tkv_array* value, const tkv_array* key_cache,
    const tkv_array* value_cache, const tkv_array* slot_mapping, const char* kv_cache_dtype,
    const tkv_array* k_scale, const tkv_array* v_scale, const tkv_threads* threads);

typedef struct tkv_paged_attention_options {
  size_t size;
  const char* kv_cache_dtype;
  const tkv_array* k_scale;
  const tkv_array* v_scale;
  float scale;    ///< 0 for 1 / sqrt(dim).
  float softcap;  ///< 0 for none.
  int64_t window;
  bool causal;
  tkv_floats sink_logits;
  const tkv_array* lse;
} tkv_paged_attention_options;

#define TKV_PAGED_ATTENTION_OPTIONS_INIT                                                         \
  {                                                                                              \
    sizeof(tkv_paged_attention_options), "auto", NULL, NULL, 0, 0, TKV_DEFAULT, true, {NULL, 0}, \
        NULL                                                                                     \
  }

/// Attends over the pools of `tkv_reshape_and_cache_flash`, which must already hold the new tokens.
TIGHTKV_API tkv_status tkv_paged_attention(
    const tkv_array* query, const tkv_array* key_cache, const tkv_array* value_cache,
    const tkv_array* cu_seqlens_q, const tkv_array* seqused_k, const tkv_array* block_table,
    const tkv_array* out, const tkv_paged_attention_options* options, const tkv_threads* threads);

/// Combines attention over two sets of tokens. `prefill_tokens_with_context` may be TKV_DEFAULT.
TIGHTKV_API tkv_status tkv_merge_attn_states(
    const tkv_array* output, const tkv_array* output_lse, const tkv_array* prefix_output,
    const tkv_array* prefix_lse, const tkv_array* suffix_output, const tkv_array* suffix_lse,
    int64_t prefill_tokens_with_context, const float* output_scale, const tkv_threads* threads);

/// Copies pages within each layer's pools, for each pair of source and destination in order.
TIGHTKV_API tkv_status tkv_copy_blocks(const tkv_array* key_caches, const tkv_array* value_caches,
                                       size_t layers, const tkv_array* block_mapping,
                                       const tkv_threads* threads);

/// ExecuTorch's write of `value` into `cache`, from row `start_pos` on, or else at `indices`.
TIGHTKV_API tkv_status tkv_update_cache(const tkv_array* value, const tkv_array* cache,
                                        int64_t start_pos, const tkv_array* indices,
                                        const tkv_threads* threads);

/// Rounds floats to int8, in groups along the last axis. Without `zero_points` it is symmetric.
TIGHTKV_API tkv_status tkv_quantize_int8(const tkv_array* x, int32_t group, const tkv_array* codes,
                                         const tkv_array* scales, const tkv_array* zero_points,
                                         const tkv_threads* threads);

/// Sets `out` to (code - zero point) * scale, clamped to the range of its type.
TIGHTKV_API tkv_status tkv_dequantize_int8(const tkv_array* codes, int32_t group,
                                           const tkv_array* scales, const tkv_array* zero_points,
                                           const tkv_array* out, const tkv_threads* threads);

#ifdef __cplusplus
}
#endif
