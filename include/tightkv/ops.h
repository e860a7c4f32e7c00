// Other engines' cache operations, on memory that they own, in their own conventions.
//
// Bad arguments throw std::invalid_argument before anything is written. "Floats" are float32,
// float16 or bfloat16, converted by value; a finite value that would overflow is refused. Indices
// are int32 or int64. A head has at most 1,024 channels.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tightkv/array.h"
#include "tightkv/export.h"
#include "tightkv/options.h"

namespace tightkv::ops {

struct Threads {
  std::optional<int> count{};  ///< By default OpenMP's.
  ParallelFor parallel_for{};
};

/// vLLM's paged write: token t goes to row `slot % page_size` of page `slot / page_size`.
///
/// - `key`, `value`: floats, [tokens, heads, dim]. Rows past the last slot are ignored.
/// - `key_cache`, `value_cache`: [pages, page_size, heads, dim], the last axis dense. The other
///   strides make a pool token-major or head-major.
/// - `slot_mapping`: [slots]. A negative slot is skipped, and of equal slots the last wins.
/// - `kv_cache_dtype`: "auto" for pools of any floats, or "float16" or "bfloat16" for pools of that
///   type; "fp8", "fp8_e4m3" or "fp8_e5m2" for pools of bytes, which receive x / scale, clamped and
///   rounded to nearest even.
/// - `k_scale`, `v_scale`: float32, one or one for each head, with or without a leading axis of 1.
///   Only FP8 uses them.
TIGHTKV_API void reshape_and_cache_flash(const Array& key, const Array& value,
                                         const MutableArray& key_cache,
                                         const MutableArray& value_cache, const Array& slot_mapping,
                                         std::string_view kv_cache_dtype, const Array& k_scale,
                                         const Array& v_scale, const Threads& threads = {});

/// The same as an InfiniOps operator. The constructor checks types, shapes and strides, and reads
/// no data. Each call takes arrays laid out like those, anywhere in memory.
class TIGHTKV_API ReshapeAndCacheFlash {
 public:
  ReshapeAndCacheFlash(const Array& key, const Array& value, const Array& slot_mapping,
                       const Array& k_scale, const Array& v_scale, std::string_view kv_cache_dtype,
                       const MutableArray& key_cache, const MutableArray& value_cache,
                       const Threads& threads = {});

  void operator()(const Array& key, const Array& value, const Array& slot_mapping,
                  const Array& k_scale, const Array& v_scale, std::string_view kv_cache_dtype,
                  const MutableArray& key_cache, const MutableArray& value_cache) const;

 private:
  std::array<Array, 7> layouts_;
  std::string kv_cache_dtype_;
  Threads threads_;
};

struct PagedAttentionOptions {
  std::string_view kv_cache_dtype = "auto";
  /// Those of the write, or a row of them for each sequence. FP8 pools need both.
  std::optional<Array> k_scale{};
  std::optional<Array> v_scale{};
  std::optional<float> scale{};    ///< By default 1 / sqrt(dim).
  std::optional<float> softcap{};  ///< Unless 0, a logit z becomes softcap * tanh(z / softcap).
  std::optional<std::int64_t> window{};  ///< Tokens that a query sees, its own included.
  bool causal = true;                    ///< If not, a query sees all its sequence's tokens.
  std::span<const float> sink_logits{};  ///< [query heads]: logits that have no value.
  std::optional<MutableArray> lse{};     ///< float32, [query heads, tokens]: gets the log-sum-exp.
};

/// Attention over the pools of `reshape_and_cache_flash`, which must already hold the new tokens.
///
/// - `query`, `out`: floats, [tokens, query heads, dim].
/// - `cu_seqlens_q`: [sequences + 1], where each sequence's queries start, then `tokens`.
/// - `seqused_k`: [sequences], the length of each. Its queries belong to its last tokens.
/// - `block_table`: [sequences, pages]. Entries that no query sees may hold anything.
///
/// A NaN among the tokens seen is found, and thrown, only once part of `out` is written.
TIGHTKV_API void paged_attention(const Array& query, const Array& key_cache,
                                 const Array& value_cache, const Array& cu_seqlens_q,
                                 const Array& seqused_k, const Array& block_table,
                                 const MutableArray& out, const PagedAttentionOptions& options = {},
                                 const Threads& threads = {});

struct MergeOptions {
  std::optional<std::int64_t> prefill_tokens_with_context{};  ///< Later tokens copy the suffix.
  std::optional<float> output_scale{};  ///< For an FP8 `output`, which receives x / scale.
};

/// Combines attention over two sets of tokens. Outputs are [tokens, heads, dim], and log-sum-exps
/// float32, [heads, tokens]; an infinite one marks an empty set. A result may replace an input.
TIGHTKV_API void merge_attn_states(const MutableArray& output,
                                   const std::optional<MutableArray>& output_lse,
                                   const Array& prefix_output, const Array& prefix_lse,
                                   const Array& suffix_output, const Array& suffix_lse,
                                   const MergeOptions& options = {}, const Threads& threads = {});

/// Copies pages within each layer's pools. `block_mapping` is [pairs, 2], of source and
/// destination, and is applied in order.
TIGHTKV_API void copy_blocks(std::span<const MutableArray> key_caches,
                             std::span<const MutableArray> value_caches, const Array& block_mapping,
                             const Threads& threads = {});

/// ExecuTorch's write of `value`, [batch, tokens, heads, dim], into `cache`, [batch, capacity,
/// heads, dim]: from row `start_pos` on, or else at `indices`, [batch, tokens], of which the last
/// wins among equals. Both are floats, or both have the same type.
TIGHTKV_API void update_cache(const Array& value, const MutableArray& cache, std::int64_t start_pos,
                              const std::optional<Array>& indices = {},
                              const Threads& threads = {});

/// Rounds finite floats to int8, in groups along the last axis, of which the last may be short.
/// `codes` has the shape of `x`; `scales` (float32) and `zero_points` (int8) have one element for
/// each group. With zero points and one group to a row, this is ExecuTorch's per-token format.
/// Without, it is symmetric, and with groups of 32, Cactus's.
TIGHTKV_API void quantize_int8(const Array& x, int group, const MutableArray& codes,
                               const MutableArray& scales,
                               const std::optional<MutableArray>& zero_points = {},
                               const Threads& threads = {});

/// `out` = (code - zero point) * scale, clamped to the range of its type.
TIGHTKV_API void dequantize_int8(const Array& codes, int group, const Array& scales,
                                 const std::optional<Array>& zero_points, const MutableArray& out,
                                 const Threads& threads = {});

}  // namespace tightkv::ops
