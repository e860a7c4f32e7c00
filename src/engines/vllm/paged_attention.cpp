#include "cache/attention_request.h"
#include "common/errors.h"
#include "engines/common/checks.h"
#include "engines/vllm/paged_batch.h"
#include "engines/vllm/split_softmax.h"
#include "tightkv/ops.h"

namespace tightkv {

using namespace detail;

namespace {

/// One Job: the same query rows of several KV heads. While decoding it takes many heads, so that a
/// token-major pool is read in the order of its memory.
struct HeadBlock {
  std::int64_t sequence;
  int first_head;
  int heads;
  std::int64_t first_row;
  int rows;            // Of each head.
  std::int64_t begin;  // The positions that its rows see.
  std::int64_t end;
};

class PagedAttention {
 public:
  PagedAttention(Runtime& runtime, const PagedBatch& batch, const AttentionRequest& request)
      : runtime_(runtime),
        batch_(batch),
        request_(request),
        output_(request.output()),
        group_(request.queries(0, 0).group) {
    // Scaled FP8 can pass the range of the float16 that it is gathered as.
    if (!is_float(batch.pools.values.element)) output_.value_dtype = DType::kFloat32;
  }

  void run() {
    Scratch scratch;
    list_jobs(scratch);
    run_split_softmax(
        runtime_.executor, jobs_,
        [&](std::size_t job, Scratch& memory) {
          return SoftmaxState::empty(memory, blocks_[job].heads * blocks_[job].rows,
                                     batch_.config.format.values.width);
        },
        [&](const Segment& segment, const SoftmaxState& state, Scratch& memory) {
          accumulate(segment, state, memory);
        },
        [&](std::size_t job, const SoftmaxState& state) { finish(blocks_[job], state); });
  }

 private:
  static constexpr int kMostRows = LoadedQueries::kMostRows;

  template <class Visit>
  void for_each_block(const Visit& visit) const {
    const LayerConfig& config = batch_.config;
    for (std::int64_t index = 0; index < std::ssize(batch_.sequences); ++index) {
      const PagedSequence& sequence = batch_.sequences[index];
      const std::int64_t all_rows = sequence.queries * group_;
      for (std::int64_t row = 0; row < all_rows; row += kMostRows) {
        const auto rows = static_cast<int>(std::min<std::int64_t>(kMostRows, all_rows - row));
        const std::int64_t begin = config.oldest_seen(batch_.newest_seen(sequence, row / group_));
        const std::int64_t end = batch_.newest_seen(sequence, (row + rows - 1) / group_) + 1;
        for (int head = 0; head < config.heads; head += kMostRows / rows) {
          const int heads = std::min(kMostRows / rows, config.heads - head);
          visit(HeadBlock{index, head, heads, row, rows, begin, end});
        }
      }
    }
  }

  void list_jobs(Scratch& scratch) {
    std::size_t count = 0;
    for_each_block([&](const HeadBlock& /*block*/) { ++count; });
    blocks_ = scratch.span<HeadBlock>(count);
    jobs_ = scratch.span<Job>(count);
    const LaneFormat& format = batch_.config.format;
    std::size_t next = 0;
    for_each_block([&](const HeadBlock& block) {
      blocks_[next] = block;
      // As for our own exact pages, but gathering one doubles the cost of reading it.
      jobs_[next++] = {static_cast<std::size_t>(ceil_div(block.end - block.begin, kPageTokens)),
                       std::int64_t{3} * block.heads * (block.rows + 8) *
                           (format.keys.width + format.values.width)};
    });
  }

  QueryRows load_queries(const HeadBlock& block, int head, Scratch& scratch) const {
    const PagedSequence& sequence = batch_.sequences[block.sequence];
    Queries queries = request_.queries(sequence.first_query, sequence.queries);
    queries.scale *= batch_.key_factors[head];
    Layer layer;
    layer.length = sequence.length;
    LoadedQueries loaded({runtime_, batch_.config, layer}, queries, head, block.first_row,
                         block.rows, scratch);
    if (!batch_.causal) std::fill_n(loaded.newest, block.rows, sequence.length - 1);
    for (int row = 0; row < block.rows; ++row) {
      loaded.oldest[row] = static_cast<std::int32_t>(batch_.config.oldest_seen(loaded.newest[row]));
    }
    return loaded.rows;
  }

  static SoftmaxState state_of(const HeadBlock& block, int head, const SoftmaxState& all) {
    const int first = head * block.rows;
    return {block.rows, all.width, all.reference + first, all.sum + first, all.out_row(first)};
  }

  void accumulate(const Segment& segment, const SoftmaxState& state, Scratch& scratch) const {
    const HeadBlock& block = blocks_[segment.job];
    auto* queries = scratch.take<QueryRows>(block.heads);
    for (int head = 0; head < block.heads; ++head) {
      queries[head] = load_queries(block, block.first_head + head, scratch);
    }
    const auto position_of = [&](std::size_t page) {
      return std::min(block.begin + static_cast<std::int64_t>(page) * kPageTokens, block.end);
    };
    PageGatherer pages(runtime_.kernels, batch_.pools, block.sequence, block.first_head,
                       block.heads, position_of(segment.begin), position_of(segment.end), scratch);
    while (pages.advance()) {
      for (int head = 0; head < block.heads; ++head) {
        runtime_.kernels.attend(batch_.config.format, {&pages.gather(head), 1}, queries[head],
                                state_of(block, head, state));
      }
    }
  }

  void finish(const HeadBlock& block, const SoftmaxState& state) const {
    const std::int64_t first_token = batch_.sequences[block.sequence].first_query;
    for (int row = 0; row < state.rows; ++row) {
      const std::int64_t kv_head = block.first_head + row / block.rows;
      const std::int64_t in_head = block.first_row + row % block.rows;
      const std::int64_t token = first_token + in_head / group_;
      const std::int64_t head = kv_head * group_ + in_head % group_;
      const std::span<float> values(state.out_row(row), state.width);
      if (std::any_of(values.begin(), values.end(), [](float x) { return std::isnan(x); })) {
        refuse("attention for query[", token, ", ", head, "] is NaN; check that the pools hold ",
               "finite numbers for all the tokens that seqused_k and block_table name");
      }
      if (state.sum[row] == 0 && block.end != 0) refuse_overflow(token, head);
      for (float& value : values) value *= batch_.value_factors[kv_head];
      output_.write(runtime_.kernels, state, row, token, head);
    }
  }

  Runtime& runtime_;
  const PagedBatch& batch_;
  const AttentionRequest& request_;
  SoftmaxOutput output_;
  int group_;  // Query heads to a KV head.
  std::span<HeadBlock> blocks_;
  std::span<Job> jobs_;
};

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
  AttendOptions attend{options.scale, options.softcap, options.sink_logits};
  if (options.lse) {
    check_destination("lse", *options.lse, {{heads, tokens}, "[query heads, tokens]"});
    check_element("lse", *options.lse, Element::kFloat32);
    attend.lse = scratch.span<float>(tokens * heads);
  }
  Runtime runtime{Pool({}, std::nullopt), active_kernels(), executor_of(threads)};
  const AttentionRequest request(runtime.kernels, false, batch.config, tensor_of(query),
                                 tensor_of(out), attend, scratch);

  PagedAttention(runtime, batch, request).run();
  request.deliver();
  if (!options.lse) return;
  for (std::int64_t i = 0; i < tokens * heads; ++i) {
    set_value(attend.lse[i], *options.lse, i % heads, i / heads);
  }
}

}  // namespace tightkv
