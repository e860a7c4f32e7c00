#include "arrays/checks.h"
#include "attention/driver.h"
#include "attention/request.h"
#include "common/errors.h"
#include "ops/rows.h"
#include "tightkv/ops.h"
#include "vllm/paged_batch.h"

namespace tightkv {

using namespace detail;

namespace {

/// vLLM's pools, gathered into open pages of ours, 64 tokens at a time from the oldest one seen.
class PoolSource final : public PageSource {
 public:
  PoolSource(const Kernels& kernels, const PagedBatch& batch) : kernels_(kernels), batch_(batch) {}

  [[nodiscard]] Workload workload(const RowBlock& block) const override {
    const Sight sight = block.sight();
    const LaneFormat& format = batch_.pools.format;
    // As for our own exact pages, but gathering one doubles the cost of reading it.
    return {static_cast<std::size_t>(ceil_div(sight.newest + 1 - sight.oldest, kPageTokens)),
            std::int64_t{3} * block.heads * (block.rows + 8) *
                (format.keys.width + format.values.width)};
  }

  void accumulate(const RowBlock& block, std::size_t begin, std::size_t end,
                  std::span<const HeadRows> heads) const override {
    const Sight sight = block.sight();
    const auto position_of = [&](std::size_t page) {
      return std::min(sight.oldest + static_cast<std::int64_t>(page) * kPageTokens,
                      sight.newest + 1);
    };
    Scratch scratch;
    PageGatherer pages(kernels_, batch_.pools, static_cast<std::int64_t>(block.sequence),
                       block.first_head, block.heads, position_of(begin), position_of(end),
                       scratch);
    while (pages.advance()) {
      for (int i = 0; i < block.heads; ++i) {
        kernels_.attend(batch_.pools.format, {&pages.gather(i), 1},
                        heads[i].queries.for_kernels(nullptr), heads[i].state);
      }
    }
  }

  [[nodiscard]] bool sees_a_token(const RowBlock& block, std::int64_t /*row*/) const override {
    return block.queries->length != 0;
  }

  [[nodiscard]] float key_factor(const RowBlock& block, int head) const override {
    return batch_.key_factors[block.sequence * batch_.layer.heads + head];
  }

  void finish_values(std::span<float> sum, const RowBlock& block, int head, std::int64_t token,
                     std::int64_t query_head) const override {
    if (std::any_of(sum.begin(), sum.end(), [](float x) { return std::isnan(x); })) {
      refuse("attention for query[", token, ", ", query_head,
             "] is NaN; check that the pools hold ",
             "finite numbers for all the tokens that seqused_k and block_table name");
    }
    const float factor = batch_.value_factors[block.sequence * batch_.layer.heads + head];
    for (float& value : sum) value *= factor;
  }

 private:
  const Kernels& kernels_;
  const PagedBatch& batch_;
};

void attend_pools(const Kernels& kernels, const Executor& executor, const PagedBatch& batch,
                  const AttentionRequest& request) {
  Scratch scratch;
  const std::span<Queries> queries = scratch.span<Queries>(batch.sequences.size());
  for (std::size_t i = 0; i < queries.size(); ++i) {
    const PagedSequence& sequence = batch.sequences[i];
    queries[i] = request.queries(sequence.first_query, sequence.queries, sequence.length);
  }
  SoftmaxOutput output = request.output();
  // Scaled FP8 can pass the range of the float16 that it is gathered as.
  if (!is_float(batch.pools.values.element)) output.value_dtype = DType::kFloat32;
  run_attention(kernels, executor,
                plan_blocks(queries, batch.layer.heads, PageOrder::kByToken, scratch),
                PoolSource(kernels, batch), output);
}

}  // namespace

void ops::paged_attention(const Array& query, const Array& key_cache, const Array& value_cache,
                          const Array& cu_seqlens_q, const Array& seqused_k,
                          const Array& block_table, const MutableArray& out,
                          const PagedAttentionOptions& options, const Threads& threads) {
  const Shape any{{kAnySize, kAnySize, kAnySize}, "[tokens, query heads, dim]"};
  check_array("query", query, any);
  check_element("query", query, kFloats);
  check_array("out", out, any);
  check_element("out", out, kFloats);
  const std::int64_t tokens = query.shape[0];
  const std::int64_t heads = query.shape[1];
  Scratch scratch;
  const PagedBatch batch(key_cache, value_cache, cu_seqlens_q, seqused_k, block_table, tokens,
                         options, scratch);
  check_apart("key_cache", key_cache, "out", out);
  check_apart("value_cache", value_cache, "out", out);
  check_apart("block_table", block_table, "out", out);
  AttendOptions attend{.scale = options.scale,
                       .softcap = options.softcap == 0.0F ? std::nullopt : options.softcap,
                       .sink_logits = options.sink_logits,
                       .causal = options.causal};
  if (options.lse) {
    check_destination("lse", *options.lse, {{heads, tokens}, "[query heads, tokens]"});
    check_element("lse", *options.lse, Element::kFloat32);
    check_apart("sink_logits", flat_array(options.sink_logits), "lse", *options.lse);
    attend.lse = scratch.span<float>(tokens * heads);
  }
  const Executor executor = executor_of(threads);
  const Kernels& kernels = active_kernels();
  const AttentionRequest request(kernels, executor, false, batch.layer, tensor_of(query),
                                 tensor_of(out), attend, scratch);

  attend_pools(kernels, executor, batch, request);
  request.deliver();
  if (!options.lse) return;
  for (std::int64_t i = 0; i < tokens * heads; ++i) {
    set_value(attend.lse[i], *options.lse, i % heads, i / heads);
  }
}

}  // namespace tightkv
