#include "cache/steps.h"

#include "arrays/checks.h"
#include "attention/request.h"
#include "cache/eviction.h"
#include "cache/one_layer.h"
#include "cache/sights.h"
#include "common/errors.h"
#include "lanes/attend.h"
#include "lanes/cut.h"
#include "lanes/filing.h"
#include "lanes/rounding.h"
#include "lanes/seal.h"
#include "lanes/upkeep.h"
#include "lanes/working_set.h"
#include "lanes/write.h"

namespace tightkv::detail {
namespace {

// `append` seals as it goes, so that a long one never holds many exact pages.
constexpr std::int64_t kValuesPerSlice = 1 << 19;

void check_tokens(const LayerConfig& config, const NewTokens& tokens, std::int64_t count) {
  check_array("k", tokens.k,
              {{count, config.heads, config.format.keys.dim}, "[tokens, kv_heads, head_dim]"});
  check_array("v", tokens.v,
              {{count, config.heads, config.format.values.dim}, "[tokens, kv_heads, value_dim]"});
}

/// Refuses at once what could only fail after long work.
void check_growth(const CacheState& cache, const LayerRef& ref, std::int64_t tokens) {
  if (tokens > kMaxLength - ref.layer.length) {
    refuse("adding ", tokens, " tokens to ", ref.layer.length, " passes the limit of ", kMaxLength,
           " for a sequence; start a new one");
  }
  const auto limit = cache.options.max_bytes;
  if (!limit || cache.options.budget || ref.config.window != 0 || ref.config.files_pages) return;
  Page smallest;
  smallest.anchors = ref.config.format.seals() ? 1 : 0;
  const std::size_t least = tokens / kPageTokens * ref.config.heads *
                            std::min(PageLayout(ref.config.format, smallest).bytes,
                                     PageLayout(ref.config.format, Page{}).bytes);
  if (least > *limit) {
    throw CacheFull(message(tokens, " tokens need at least ", least, " bytes, but max_bytes is ",
                            *limit, "; raise max_bytes, or use a smaller format or a budget"));
  }
}

void write_slice(Transaction& transaction, const LayerRef& ref, const NewTokens& tokens,
                 std::int64_t first, std::int64_t count) {
  if (write_tokens(transaction, ref, slice_of(tokens.k, first, count),
                   slice_of(tokens.v, first, count))) {
    return;
  }
  check_values(ref.runtime.kernels, "k", tokens.k, ref.config.format.dtype);
  check_values(ref.runtime.kernels, "v", tokens.v, ref.config.format.dtype);
  refuse("k or v changed during the call; let no other thread write to them");
}

void age_pages(Transaction& transaction, const LayerRef& ref) {
  // Sealing comes first, so that the balance follows the same pages however they arrive.
  seal_old_pages(transaction, ref);
  slide_window(transaction, ref);
}

void check_lengths(std::span<const std::int64_t> lengths, std::int64_t tokens) {
  std::int64_t total = 0;
  for (const std::int64_t length : lengths) {
    if (length < 0 || length > kMaxLength) {
      refuse("a sequence is given ", length, " tokens; use 0 to ", kMaxLength);
    }
    total += length;
  }
  if (total != tokens) {
    refuse("lengths add up to ", total, ", but q has ", tokens,
           " tokens; concatenate the sequences' tokens, and give the count of each");
  }
}

AttentionRequest request_for(const CacheState& cache, const LayerConfig& config, const Tensor& q,
                             const MutableTensor& out, const AttendOptions& options,
                             Scratch& scratch) {
  return {cache.runtime.kernels,
          cache.runtime.executor,
          cache.options.max_bytes.has_value(),
          {config.heads, config.format, config.sinks, config.window, config.query_form},
          q,
          out,
          options,
          scratch};
}

/// The request's queries belong to the last `tokens` tokens of the layer, unless `sights` say what
/// they see.
void attend_newest(const LayerRef& ref, const AttentionRequest& request, std::int64_t tokens,
                   const Sight* sights = nullptr) {
  const Layer* const layer = &ref.layer;
  Queries queries = request.queries(0, tokens, layer->length);
  queries.sights = sights;
  attend_lanes(ref.runtime, ref.config, {&layer, 1}, {&queries, 1}, request.output());
  request.deliver();
}

}  // namespace

void append_tokens(SequenceState& sequence, int layer, const NewTokens& tokens) {
  const LayerRef ref = sequence.layer(layer);
  const std::int64_t count = tokens.k.shape[0];
  check_tokens(ref.config, tokens, count);
  check_growth(*sequence.cache, ref, count);
  const std::int64_t slice =
      round_up(kValuesPerSlice / ref.config.heads / ref.config.format.keys.width + 1, kPageTokens);
  Transaction transaction(ref.runtime.pool);
  for (std::int64_t first = 0; first < count; first += slice) {
    const std::int64_t pages = ref.layer.length / kPageTokens;
    write_slice(transaction, ref, tokens, first, std::min(slice, count - first));
    age_pages(transaction, ref);
    if (ref.layer.length / kPageTokens != pages) file_cold_pages(&transaction, ref);
  }
  enforce_budget(transaction, sequence);
  transaction.commit();
}

void append_and_attend(CacheState& cache, std::span<SequenceState* const> sequences,
                       std::span<const std::int64_t> lengths, int layer, const Tensor& q,
                       const NewTokens& tokens, const MutableTensor& out,
                       const AttendOptions& options, const Sight* sights) {
  const LayerConfig& config = cache.config(layer);
  check_lengths(lengths, q.shape[0]);
  check_tokens(config, tokens, q.shape[0]);
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    check_growth(cache, sequences[i]->layer(layer), lengths[i]);
  }
  Scratch scratch;
  const AttentionRequest request = request_for(cache, config, q, out, options, scratch);

  Transaction transaction(cache.runtime.pool);
  const std::span<const Layer*> layers = scratch.span<const Layer*>(sequences.size());
  const std::span<Queries> queries = scratch.span<Queries>(sequences.size());
  const std::span<bool> is_step = scratch.span<bool>(sequences.size());
  const std::size_t lanes = sequences.size() * config.heads;
  const std::span<LanePass> passes(scratch.zeros<LanePass>(lanes), lanes);
  const auto passes_of = [&](std::size_t i) {
    return passes.subspan(i * config.heads, config.heads);
  };
  Upkeep upkeep(lanes, scratch);
  std::int64_t first = 0;
  for (std::size_t i = 0; i < sequences.size(); first += lengths[i++]) {
    const LayerRef ref = sequences[i]->layer(layer);
    layers[i] = &ref.layer;
    queries[i] = request.queries(first, lengths[i], ref.layer.length + lengths[i]);
    if (sights != nullptr) queries[i].sights = sights + first;
    if (lengths[i] == 0) continue;
    write_slice(transaction, ref, tokens, first, lengths[i]);
    cache.policy.observe(ref, queries[i]);
    is_step[i] = upkeep.take_on(transaction, ref, queries[i]);
    if (!is_step[i]) observe_for_rounding(ref, queries[i]);
    plan_passes(ref, queries[i], passes_of(i), scratch);
  }
  attend_lanes(cache.runtime, config, layers, queries, request.output(), passes, &upkeep);
  upkeep.install();
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    if (lengths[i] == 0) continue;
    const LayerRef ref = sequences[i]->layer(layer);
    choose_working_sets(ref, sequences[i]->layers, queries[i], passes_of(i));
    (is_step[i] ? slide_window : age_pages)(transaction, ref);
    cache.policy.observe_once_sealed(ref, queries[i]);
    enforce_budget(transaction, *sequences[i]);
    const auto read_everything = [](const LanePass& pass) { return pass.pages.empty(); };
    const std::span<const LanePass> own = passes_of(i);
    if (std::any_of(own.begin(), own.end(), read_everything)) file_cold_pages(&transaction, ref);
  }
  transaction.commit();
  request.deliver();
}

void attend_only(SequenceState& sequence, int layer, const Tensor& q, const MutableTensor& out,
                 const AttendOptions& options) {
  const LayerRef ref = sequence.layer(layer);
  const std::int64_t count = q.shape[0];
  if (count > ref.layer.length) {
    refuse("q has ", count, " tokens, but layer ", layer, " has seen only ", ref.layer.length,
           "; append their keys and values first, or pass k and v");
  }
  Scratch scratch;
  const AttentionRequest request =
      request_for(*sequence.cache, ref.config, q, out, options, scratch);
  if (count != 0 && !window_intact(ref, ref.layer.length - count)) {
    refuse("q has ", count, " tokens, but the window of layer ", layer,
           " has freed tokens that the first of them sees; pass k and v with q, or at most ",
           kRollbackReach, " queries");
  }
  attend_newest(ref, request, count);
}

void attend_within(const Sequence& sequence, int layer, const Tensor& q,
                   std::span<const Sight> sights, const MutableTensor& out,
                   const AttendOptions& options) {
  const LockedSequence self(sequence);
  const LayerRef ref = self->layer(layer);
  Scratch scratch;
  attend_newest(ref, request_for(*self->cache, ref.config, q, out, options, scratch), q.shape[0],
                sights.data());
}

void attend_without_storing(const Sequence& sequence, int layer, const Tensor& q, const Tensor& k,
                            const Tensor& v, const MutableTensor& out,
                            const AttendOptions& options) {
  const LockedSequence self(sequence);
  const LayerRef ref = self->layer(layer);
  const std::int64_t count = q.shape[0];
  check_tokens(ref.config, {k, v}, count);
  check_growth(*self->cache, ref, count);
  Scratch scratch;
  const AttentionRequest request = request_for(*self->cache, ref.config, q, out, options, scratch);
  Transaction never_committed(ref.runtime.pool);
  write_slice(never_committed, ref, {k, v}, 0, count);
  attend_newest(ref, request, count);
}

}  // namespace tightkv::detail
