// The C interface: C99, and a stable ABI. Each function does what its namesake in cache.h does.
//
// A function that fails changes nothing, and `tkv_last_error` says why.
//
// A struct that starts with `size` may gain fields. Start from its TKV_*_INIT, which sets `size`
// and the defaults, and a program keeps working with later versions of the library.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "tightkv/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum tkv_status {
  TKV_OK = 0,
  TKV_INVALID_ARGUMENT = 1,
  TKV_CACHE_FULL = 2,     ///< The call would pass `max_bytes`.
  TKV_OUT_OF_MEMORY = 3,  ///< The machine, or the embedder's allocator, has no more.
  TKV_BAD_SNAPSHOT = 4,
  TKV_SYSTEM_ERROR = 5,  ///< The operating system or a device refused something.
  TKV_INTERNAL_ERROR = 6
} tkv_status;

/// The message of this thread's latest failure, valid until its next one. Never null.
TIGHTKV_API const char* tkv_last_error(void);

/// The version of the library that is loaded, as "major.minor.patch".
TIGHTKV_API const char* tkv_version(void);

/// The instruction set that new caches use. The name is never freed.
TIGHTKV_API tkv_status tkv_isa(const char** name);

/// Those that this CPU can run, fastest first; null after the last.
TIGHTKV_API const char* tkv_supported_isa(size_t index);

/// Leaves an integer option to the library.
#define TKV_DEFAULT (-1)

typedef int32_t tkv_dtype;
enum { TKV_FLOAT32 = 0, TKV_FLOAT16 = 1, TKV_BFLOAT16 = 2 };

typedef int32_t tkv_format;
enum { TKV_EXACT = 0, TKV_INT8 = 1, TKV_INT4 = 2, TKV_INT3 = 3, TKV_INT2 = 4 };

typedef int32_t tkv_share;
enum { TKV_SHARE_HEAD = 0, TKV_SHARE_LAYER = 1, TKV_SHARE_MODEL = 2, TKV_SHARE_PYRAMID = 3 };

/// A borrowed array, [tokens, heads, dim]. Strides count elements. Only outputs are written to.
typedef struct tkv_tensor {
  const void* data;
  tkv_dtype dtype;
  int64_t shape[3];
  int64_t strides[3];
} tkv_tensor;

/// Describes a dense array whose last axis is `dim`. It reads and copies nothing.
TIGHTKV_API tkv_tensor tkv_contiguous(const void* data, tkv_dtype dtype, int64_t tokens,
                                      int64_t heads, int64_t dim);

typedef struct tkv_floats {
  const float* data;
  size_t count;
} tkv_floats;

typedef struct tkv_layer_options {
  size_t size;
  int32_t kv_heads;
  int32_t head_dim;
  int32_t value_dim;
  tkv_format format;
  tkv_format value_format;
  bool rope_interleaved;
  int64_t recent;
  int64_t sinks;
  int64_t window;
  const double* rope_inv_freq;  ///< [rope_pairs], or null.
  size_t rope_pairs;
  int64_t no_rope;  ///< If not 0, declares that the layer has no rotary embedding.
  int64_t latent;   ///< If 1, the values are a part of the keys too; see options.h.
} tkv_layer_options;

#define TKV_LAYER_OPTIONS_INIT                                                               \
  {                                                                                          \
    sizeof(tkv_layer_options), 0, 0, TKV_DEFAULT, TKV_INT8, TKV_DEFAULT, false, TKV_DEFAULT, \
        TKV_DEFAULT, TKV_DEFAULT, NULL, 0, 0, 0                                              \
  }

/// Where pages come from, in slabs of 2 MiB or more. Set both functions or neither.
typedef struct tkv_allocator {
  void* (*allocate)(void* context, size_t bytes);  ///< Aligned to 64 bytes, or null.
  void (*deallocate)(void* context, void* memory, size_t bytes);
  void* context;
} tkv_allocator;

typedef void (*tkv_task)(void* argument, size_t index);

/// The embedder's own threads, used instead of OpenMP.
typedef struct tkv_parallel_for {
  /// Calls `task(argument, i)` for every i below `count`, on any threads, and waits for them all.
  void (*run)(void* context, size_t count, tkv_task task, void* argument);
  void* context;
} tkv_parallel_for;

typedef struct tkv_policy_parameter {
  const char* name;
  double value;
} tkv_policy_parameter;

typedef struct tkv_cache_options {
  size_t size;
  const tkv_layer_options* layers;  ///< [layer_count]
  size_t layer_count;
  tkv_dtype dtype;
  int32_t threads;
  const char* policy;                             ///< Its name, or null for the default.
  const tkv_policy_parameter* policy_parameters;  ///< [policy_parameter_count]
  size_t policy_parameter_count;
  tkv_share policy_share;
  bool shift_sinks;
  int64_t budget;
  int64_t max_bytes;
  const char* identity;  ///< Or null.
  tkv_allocator allocator;
  tkv_parallel_for parallel_for;
  int64_t policy_summaries;  ///< Tokens a head that stand for the evicted ones.
  int64_t skip_values;       ///< 1: values that get next to no weight are not read.
  double working_set;        ///< The share of a long context that decoding reads, or TKV_DEFAULT.
  const char* page_folder;   ///< Where pages outside the working set go, or null for memory.
} tkv_cache_options;

#define TKV_CACHE_OPTIONS_INIT                                                                \
  {                                                                                           \
    sizeof(tkv_cache_options), NULL, 0, TKV_FLOAT16, TKV_DEFAULT, NULL, NULL, 0, TKV_DEFAULT, \
        false, TKV_DEFAULT, TKV_DEFAULT, NULL, {NULL, NULL, NULL}, {NULL, NULL}, 0, 0,        \
        TKV_DEFAULT, NULL                                                                     \
  }

/// These set a field from text that a user has typed, such as "format" to "int4", with the names,
/// values and errors of the `tightkv` command. For "identity" and "page_folder", `text` itself is
/// kept, not a copy.
TIGHTKV_API tkv_status tkv_layer_options_set(tkv_layer_options* options, const char* name,
                                             const char* text);

/// The same for a cache's options.
TIGHTKV_API tkv_status tkv_cache_options_set(tkv_cache_options* options, const char* name,
                                             const char* text);

typedef struct tkv_attend_options {
  size_t size;
  float scale;             ///< 0 for 1 / sqrt(head_dim).
  float softcap;           ///< 0 for none.
  tkv_floats sink_logits;  ///< [query heads], or empty.
  float* lse;              ///< Receives [tokens][query heads], if `lse_count` is not 0.
  size_t lse_count;
  int64_t chunk;       ///< A query sees only its own chunk of so many positions; 0 for none.
  int32_t threads;     ///< For this call; 0 or TKV_DEFAULT for the cache's count.
  int32_t non_causal;  ///< If not 0, the call's own tokens all see each other.
} tkv_attend_options;

#define TKV_ATTEND_OPTIONS_INIT \
  { sizeof(tkv_attend_options), 0, 0, {NULL, 0}, NULL, 0, 0, 0, 0 }

typedef struct tkv_stats {
  size_t size;
  size_t bytes;
  size_t reserved_bytes;
  size_t sequences;
} tkv_stats;

#define TKV_STATS_INIT \
  { sizeof(tkv_stats), 0, 0, 0 }

typedef struct tkv_cache tkv_cache;
typedef struct tkv_sequence tkv_sequence;

/// Makes a cache. The options are copied, but the contexts of their callbacks must outlive the
/// cache's sequences.
TIGHTKV_API tkv_status tkv_cache_create(const tkv_cache_options* options, tkv_cache** cache);

/// Frees the handle. The cache's sequences stay usable. Destroying null does nothing, for every
/// kind of handle.
TIGHTKV_API void tkv_cache_destroy(tkv_cache* cache);

/// Reports the memory that the cache's sequences hold. Start `stats` from TKV_STATS_INIT.
TIGHTKV_API tkv_status tkv_cache_stats(const tkv_cache* cache, tkv_stats* stats);

/// Appends and attends for `count` sequences, whose tokens are concatenated, `lengths[i]` each.
TIGHTKV_API tkv_status tkv_cache_attend(const tkv_cache* cache, int32_t layer,
                                        tkv_sequence* const* sequences, const int64_t* lengths,
                                        size_t count, const tkv_tensor* q, const tkv_tensor* k,
                                        const tkv_tensor* v, const tkv_tensor* out,
                                        const tkv_attend_options* options);

/// Makes an empty sequence, which the caller destroys.
TIGHTKV_API tkv_status tkv_sequence_create(const tkv_cache* cache, tkv_sequence** sequence);

/// Makes an independent sequence that shares this one's pages. The caller destroys it.
TIGHTKV_API tkv_status tkv_sequence_fork(const tkv_sequence* sequence, tkv_sequence** fork);

/// Frees the sequence, and every page that nothing else shares.
TIGHTKV_API void tkv_sequence_destroy(tkv_sequence* sequence);

/// Stores `k` and `v`, and attends causally. If both are null, the queries belong to the last
/// tokens appended. `options` may be null.
TIGHTKV_API tkv_status tkv_sequence_attend(tkv_sequence* sequence, int32_t layer,
                                           const tkv_tensor* q, const tkv_tensor* k,
                                           const tkv_tensor* v, const tkv_tensor* out,
                                           const tkv_attend_options* options);

/// Stores `k` and `v`, [tokens, kv_heads, dim], without attending. Layers may be filled in any
/// order.
TIGHTKV_API tkv_status tkv_sequence_append(tkv_sequence* sequence, int32_t layer,
                                           const tkv_tensor* k, const tkv_tensor* v);

/// Sets `length` to the number of tokens that the layer has seen, evicted or not. That is its next
/// position.
TIGHTKV_API tkv_status tkv_sequence_length(const tkv_sequence* sequence, int32_t layer,
                                           int64_t* length);

/// Sets `count` to the tokens that the newest one can see, and copies them to each array that is
/// not null: [capacity], [capacity][head_dim] and [capacity][value_dim]. A capacity of the layer's
/// length is always enough.
TIGHTKV_API tkv_status tkv_sequence_read(const tkv_sequence* sequence, int32_t layer, int32_t head,
                                         size_t capacity, int64_t* positions, float* keys,
                                         float* values, size_t* count);

/// Writes the keys, the values or both of the positions from `start` on, which every head must
/// hold, to arrays of [tokens, kv_heads, dim]. One of `k` and `v` may be null.
TIGHTKV_API tkv_status tkv_sequence_read_range(const tkv_sequence* sequence, int32_t layer,
                                               int64_t start, const tkv_tensor* k,
                                               const tkv_tensor* v);

/// As `tkv_sequence_read`, for the policy's score of each token held.
TIGHTKV_API tkv_status tkv_sequence_scores(const tkv_sequence* sequence, int32_t layer,
                                           int32_t head, size_t capacity, float* scores,
                                           size_t* count);

/// Cuts every longer layer to `length` tokens. A layer with a window can go back 64 tokens from the
/// greatest length that it has had, and may refuse to go further.
TIGHTKV_API tkv_status tkv_sequence_truncate(tkv_sequence* sequence, int64_t length);

/// Truncates to `tokens` below the length of the longest layer.
TIGHTKV_API tkv_status tkv_sequence_rollback(tkv_sequence* sequence, int64_t tokens);

/// Drops positions `start` to `stop - 1` in every layer and head. With `close_gap`, later tokens
/// move down and the length falls. That needs a RoPE, or `no_rope`, on every layer.
TIGHTKV_API tkv_status tkv_sequence_remove(tkv_sequence* sequence, int64_t start, int64_t stop,
                                           bool close_gap);

/// Keeps only these positions in one head, and frees the rest.
TIGHTKV_API tkv_status tkv_sequence_retain(tkv_sequence* sequence, int32_t layer, int32_t head,
                                           const int64_t* positions, size_t count);

/// Sets the positions, present or future, that neither eviction nor a budget drops.
TIGHTKV_API tkv_status tkv_sequence_protect(tkv_sequence* sequence, const int64_t* positions,
                                            size_t count);

/// Keeps the fraction `keep` of the tokens held, by the policy's scores. `share` may be
/// TKV_DEFAULT.
TIGHTKV_API tkv_status tkv_sequence_evict(tkv_sequence* sequence, double keep, tkv_share share);

/// Evicts by the caller's scores: one entry for each KV head of each layer, layer after layer.
TIGHTKV_API tkv_status tkv_sequence_evict_by(tkv_sequence* sequence, double keep, tkv_share share,
                                             const tkv_floats* scores, size_t count);

/// Writes a snapshot. Whatever happens meanwhile, `path` holds its old contents or the whole
/// snapshot.
TIGHTKV_API tkv_status tkv_sequence_save(const tkv_sequence* sequence, const char* path);

/// Makes a sequence that goes on exactly as the saved one would. A file that is damaged, or comes
/// from a cache with other settings, gives TKV_BAD_SNAPSHOT.
TIGHTKV_API tkv_status tkv_cache_load(const tkv_cache* cache, const char* path,
                                      tkv_sequence** sequence);

/// Writes a snapshot to memory, which the caller frees with `tkv_bytes_free`.
TIGHTKV_API tkv_status tkv_sequence_to_bytes(const tkv_sequence* sequence, void** bytes,
                                             size_t* size);

/// Frees what `tkv_sequence_to_bytes` returned. Null does nothing.
TIGHTKV_API void tkv_bytes_free(void* bytes);

/// The same as `tkv_cache_load`, from memory.
TIGHTKV_API tkv_status tkv_cache_from_bytes(const tkv_cache* cache, const void* bytes, size_t size,
                                            tkv_sequence** sequence);

typedef struct tkv_prefix_store_options {
  size_t size;
  const char* directory;  ///< Null for a store in memory.
  int64_t max_bytes;
  double timeout;                                    ///< In seconds; 0 for the default.
  void (*warn)(void* context, const char* message);  ///< Null for standard error.
  void* warn_context;
} tkv_prefix_store_options;

#define TKV_PREFIX_STORE_OPTIONS_INIT \
  { sizeof(tkv_prefix_store_options), NULL, TKV_DEFAULT, 0, NULL, NULL }

typedef struct tkv_prefix_stats {
  size_t size;
  size_t hits;
  size_t misses;
  size_t hit_tokens;
  size_t bytes;
} tkv_prefix_stats;

#define TKV_PREFIX_STATS_INIT \
  { sizeof(tkv_prefix_stats), 0, 0, 0, 0 }

/// See prefix_store.h. `options`, `salt`, `stored` and `pinned` may be null.
typedef struct tkv_prefix_store tkv_prefix_store;

/// Makes a store in memory or in a directory. A directory needs a cache with an identity.
TIGHTKV_API tkv_status tkv_prefix_store_create(const tkv_cache* cache,
                                               const tkv_prefix_store_options* options,
                                               tkv_prefix_store** store);

/// Frees the handle. A store in memory gives its pages back, and a directory keeps its files.
TIGHTKV_API void tkv_prefix_store_destroy(tkv_prefix_store* store);

/// Stores as many of `tokens` as every layer of `sequence` has seen, and sets `stored` to how many
/// can now be found. It stores nothing of a sequence that has been evicted from.
TIGHTKV_API tkv_status tkv_prefix_store_put(tkv_prefix_store* store, const int64_t* tokens,
                                            size_t token_count, const char* salt,
                                            const tkv_sequence* sequence, int64_t* stored);

/// Makes a sequence of the longest stored prefix, to within 64 tokens and short of the last one. It
/// is empty after a miss, and the caller destroys it in any case.
TIGHTKV_API tkv_status tkv_prefix_store_get(tkv_prefix_store* store, const int64_t* tokens,
                                            size_t token_count, const char* salt,
                                            tkv_sequence** sequence);

/// Stores a sequence of exactly these tokens as it is, evicted or not, with its policy's state.
TIGHTKV_API tkv_status tkv_prefix_store_put_whole(tkv_prefix_store* store, const int64_t* tokens,
                                                  size_t token_count, const char* salt,
                                                  const tkv_sequence* sequence, int64_t* stored);

/// Makes a sequence of what was stored whole under exactly these tokens, or else an empty one.
TIGHTKV_API tkv_status tkv_prefix_store_get_whole(tkv_prefix_store* store, const int64_t* tokens,
                                                  size_t token_count, const char* salt,
                                                  tkv_sequence** sequence);

/// Keeps what is now stored of `tokens`, whatever the limit, and sets `pinned` to how many that is.
TIGHTKV_API tkv_status tkv_prefix_store_pin(tkv_prefix_store* store, const int64_t* tokens,
                                            size_t token_count, const char* salt, int64_t* pinned);

/// Undoes `tkv_prefix_store_pin` for the same tokens and salt.
TIGHTKV_API tkv_status tkv_prefix_store_unpin(tkv_prefix_store* store, const int64_t* tokens,
                                              size_t token_count, const char* salt);

/// Drops every entry that is not pinned.
TIGHTKV_API tkv_status tkv_prefix_store_clear(tkv_prefix_store* store);

/// Reports this handle's hits and misses, and the bytes of the whole store. Start `stats` from
/// TKV_PREFIX_STATS_INIT.
TIGHTKV_API tkv_status tkv_prefix_store_stats(tkv_prefix_store* store, tkv_prefix_stats* stats);

#ifdef __cplusplus
}
#endif
