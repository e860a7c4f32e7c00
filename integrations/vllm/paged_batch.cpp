#include "vllm/paged_batch.h"

#include "common/limits.h"
#include "vllm/kv_cache_dtype.h"
#include "vllm/pools.h"

namespace tightkv::detail {
namespace {

PagedPools pools_of(Array keys, Array values, const Array& block_table,
                    std::string_view kv_cache_dtype) {
  check_pools(keys, values, kv_cache_dtype);
  const std::optional<Element> float8 = float8_of(kv_cache_dtype);
  if (float8) keys.element = values.element = *float8;
  check_element("value_cache", values, keys.element);
  return {keys,
          values,
          block_table,
          {SideFormat::of(static_cast<int>(keys.shape[3]), Format::kExact),
           SideFormat::of(static_cast<int>(values.shape[3]), Format::kExact),
           float8 ? DType::kFloat16 : dtype_of(keys.element)}};
}

std::int64_t window_of(const ops::PagedAttentionOptions& options) {
  if (!options.window) return 0;
  if (*options.window < 1) refuse("window is ", *options.window, "; pass 1 or more, or none");
  if (!options.causal) refuse("a window ends at its query, but causal is off; use one of the two");
  return std::min(*options.window, kMaxLength);
}

std::span<float> factors_of(std::string_view name, const std::optional<Array>& scales,
                            const Array& pool, std::int64_t sequences, Scratch& scratch) {
  const std::int64_t heads = pool.shape[2];
  const std::span<float> factors = scratch.span<float>(sequences * heads);
  std::fill(factors.begin(), factors.end(),
            pool.element == Element::kFloat8E4M3 ? kGatheredE4M3Factor : 1);
  if (scales) check_scales_layout(name, *scales, heads, sequences);
  if (is_float(pool.element)) return factors;
  if (!scales) refuse(name, " is missing; pass the one that the FP8 pools were written with");
  for (std::int64_t sequence = 0; sequence < sequences; ++sequence) {
    const Array row = scales_for(*scales, sequence);
    check_scale_values(name, row);
    for (std::int64_t head = 0; head < heads; ++head) {
      factors[sequence * heads + head] *= scale_of(row, head);
    }
  }
  return factors;
}

void check_indices(std::string_view name, const Array& array, const Shape& shape) {
  check_array(name, array, shape);
  check_element(name, array, kIndices);
}

std::span<PagedSequence> sequences_of(const Array& cu_seqlens_q, const Array& seqused_k,
                                      std::int64_t tokens, Scratch& scratch) {
  check_indices("seqused_k", seqused_k, {{kAnySize}, "[sequences]"});
  const std::int64_t count = seqused_k.shape[0];
  check_indices("cu_seqlens_q", cu_seqlens_q, {{count + 1}, "[sequences + 1]"});
  if (index_at(cu_seqlens_q, 0) != 0 || index_at(cu_seqlens_q, count) != tokens) {
    refuse("cu_seqlens_q runs from ", index_at(cu_seqlens_q, 0), " to ",
           index_at(cu_seqlens_q, count), "; make it run from 0 to the ", tokens, " queries");
  }
  const std::span<PagedSequence> sequences = scratch.span<PagedSequence>(count);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t begin = index_at(cu_seqlens_q, i);
    const std::int64_t end = index_at(cu_seqlens_q, i + 1);
    if (end < begin) {
      refuse("cu_seqlens_q falls from ", begin, " to ", end, "; pass the running total of queries");
    }
    sequences[i] = {begin, end - begin, index_at(seqused_k, i)};
  }
  return sequences;
}

void check_pages(const PagedBatch& batch, std::int64_t index) {
  const PagedSequence& sequence = batch.sequences[index];
  const Array& table = batch.pools.block_table;
  const std::int64_t pages = batch.pools.keys.shape[0];
  const std::int64_t page_size = batch.pools.keys.shape[1];
  const std::int64_t least = batch.causal ? sequence.queries : 0;
  if (sequence.length < least || sequence.length > kMaxLength) {
    refuse("seqused_k[", index, "] is ", sequence.length, " for ", sequence.queries,
           " queries; pass the length with the new tokens included, from ", least, " to ",
           kMaxLength);
  }
  if (sequence.queries == 0) return;
  const std::int64_t end = ceil_div(sequence.length, page_size);
  if (end > table.shape[1]) {
    refuse("seqused_k[", index, "] is ", sequence.length, ", which takes ", end,
           " pages, but block_table has ", table.shape[1], " for each sequence; widen it");
  }
  const std::int64_t start = sequence.length - sequence.queries;
  const std::int64_t oldest =
      Mask{.window = batch.layer.window}.sight(start, start, sequence.length).oldest;
  for (std::int64_t entry = oldest / page_size; entry < end; ++entry) {
    const std::int64_t page = index_at(table, index, entry);
    if (page < 0 || page >= pages) {
      refuse("block_table[", index, ", ", entry, "] is ", page, ", but the pools have ", pages,
             " pages; use 0 to ", pages - 1);
    }
  }
}

}  // namespace

PagedBatch::PagedBatch(const Array& key_cache, const Array& value_cache, const Array& cu_seqlens_q,
                       const Array& seqused_k, const Array& block_table, std::int64_t tokens,
                       const ops::PagedAttentionOptions& options, Scratch& scratch)
    : pools(pools_of(key_cache, value_cache, block_table, options.kv_cache_dtype)),
      causal(options.causal),
      sequences(sequences_of(cu_seqlens_q, seqused_k, tokens, scratch)),
      key_factors(
          factors_of("k_scale", options.k_scale, pools.keys, std::ssize(sequences), scratch)),
      value_factors(
          factors_of("v_scale", options.v_scale, pools.values, std::ssize(sequences), scratch)) {
  layer = {.heads = static_cast<int>(pools.keys.shape[2]),
           .format = pools.format,
           .window = window_of(options)};
  check_indices("block_table", block_table,
                {{std::ssize(sequences), kAnySize}, "[sequences, pages]"});
  for (std::int64_t i = 0; i < std::ssize(sequences); ++i) check_pages(*this, i);
}

}  // namespace tightkv::detail
