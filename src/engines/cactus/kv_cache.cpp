#include "cache/state.h"
#include "common/errors.h"
#include "engines/cactus/gaps.h"
#include "engines/cactus/options.h"
#include "engines/common/rows.h"
#include "lanes/tensor_checks.h"
#include "lanes/values.h"
#include "tightkv/cactus.h"
#include "tightkv/ops.h"

namespace tightkv::cactus {

using detail::Access;
using detail::refuse;

namespace {

constexpr std::string_view kAxes = "[rows, kv_heads, head_dim]";

/// Checks one side of a graph step, and returns its new rows.
Tensor new_rows(const detail::LayerRef& ref, std::string_view name, const Tensor& given,
                std::int64_t held, std::int64_t tokens) {
  const std::int64_t rows = given.shape[0];
  if (rows < tokens || (rows != tokens && rows - tokens != held)) {
    refuse(name, " has ", rows, " rows; pass the ", tokens, " new ones, alone or after the ", held,
           " held");
  }
  detail::check_input(name, given, {rows, ref.config.heads, ref.config.format.keys.dim}, kAxes);
  const Tensor step = detail::slice_of(given, rows - tokens, tokens);
  check_values(ref.runtime.kernels, name, step, ref.config.format.dtype);
  return step;
}

}  // namespace

KVCache::KVCache(const Options& options)
    : cache_(detail::core_options(options)),
      sequence_(cache_.sequence()),
      ledgers_(cache_.options().layers.size()) {
  int stores = 0;
  for (const Layer& layer : options.layers) {
    owners_.push_back(detail::holds_rows(layer));
    stores_.push_back(owners_.back() ? std::optional(stores++) : std::nullopt);
  }
  for (std::size_t i = 0; i < stores_.size(); ++i) {
    if (const auto source = options.layers[i].shares) stores_[i] = stores_[*source];
  }
}

int KVCache::store_of(int layer) const {
  if (layer < 0 || layer >= std::ssize(stores_)) {
    refuse("layer is ", layer, ", but the cache has ", stores_.size(), "; use 0 to ",
           std::ssize(stores_) - 1);
  }
  if (!stores_[layer]) refuse("layer ", layer, " has no rows; give it sizes, or a layer to share");
  return *stores_[layer];
}

void KVCache::attend(int layer, const Tensor& q, const Rows& step, const MutableTensor& out,
                     const AttendOptions& options) const {
  // The step goes into a fork of this one layer, which is then thrown away.
  const int store = store_of(layer);
  const detail::SequenceState& state = Access::state(sequence_);
  std::vector<detail::Layer> layers(state.layers.size());
  layers[store] = state.layers[store];
  Access::wrap(std::make_unique<detail::SequenceState>(state.cache, std::move(layers)))
      .attend(store, q, step.keys, step.values, out, options);
}

void KVCache::append(int store, const Rows& rows) {
  sequence_.append(store, rows.keys, rows.values);
  const detail::LayerConfig& config = Access::state(cache_)->layers[store];
  Ledger& ledger = ledgers_[store];
  for (const std::int64_t end = ledger.seen + rows.keys.shape[0]; ledger.seen < end;
       ++ledger.seen) {
    if (ledger.seen < config.sinks) {
      ledger.sinks.push_back(ledger.seen);
      continue;
    }
    ledger.others.push_back(ledger.seen);
    if (std::ssize(ledger.others) == config.window) ledger.others.pop_front();
  }
}

void KVCache::update_from_graph(std::span<const Rows> layers, std::int64_t tokens) {
  if (layers.size() != stores_.size()) {
    refuse("the step has ", layers.size(), " layers, but the cache has ", stores_.size(),
           "; pass an entry for each");
  }
  if (tokens < 0) refuse("tokens is ", tokens, "; pass the number of new tokens, 0 or more");
  detail::Scratch scratch;
  const std::span<Rows> steps = scratch.span<Rows>(ledgers_.size());
  for (int i = 0; i < std::ssize(layers); ++i) {
    if (!owners_[i]) continue;
    const detail::LayerRef ref = Access::state(sequence_).layer(store_of(i));
    const std::string entry = "layers[" + std::to_string(i) + "].";
    steps[store_of(i)] = {new_rows(ref, entry + "keys", layers[i].keys, rows_held(i), tokens),
                          new_rows(ref, entry + "values", layers[i].values, rows_held(i), tokens)};
  }
  for (int store = 0; store < std::ssize(steps); ++store) append(store, steps[store]);
}

void KVCache::update_from_npu(int layer, const Rows& chunk) {
  const int store = store_of(layer);
  if (!owners_[layer]) refuse("layer ", layer, " shares another layer's rows; update that one");
  append(store, chunk);
}

/// `ranges` has positions [first, second) for each of the core's layers.
void KVCache::drop(std::span<const std::pair<std::int64_t, std::int64_t>> ranges) {
  detail::SequenceState& state = Access::state(sequence_);
  detail::Transaction transaction(state.cache->runtime.pool);
  std::vector<Ledger> ledgers = ledgers_;
  std::vector<int> changed;
  for (int store = 0; store < std::ssize(ledgers); ++store) {
    const auto dropped = [&](std::int64_t position) {
      return position >= ranges[store].first && position < ranges[store].second;
    };
    Ledger& ledger = ledgers[store];
    if (std::erase_if(ledger.sinks, dropped) + std::erase_if(ledger.others, dropped) == 0) continue;
    const std::deque<std::int64_t>& before = ledgers_[store].others;
    std::vector<std::int64_t> numbers = ledger.sinks;
    std::int64_t number = state.layers[store].length - std::ssize(before);
    for (const std::int64_t position : before) {
      if (!dropped(position)) numbers.push_back(number);
      ++number;
    }
    keep_rows(transaction, state.layer(store), numbers);
    changed.push_back(store);
  }
  transaction.commit();
  for (const int store : changed) close_gaps(state.layer(store));
  ledgers_ = std::move(ledgers);
  state.cache->runtime.pool.trim();
}

void KVCache::remove_token_range(std::int64_t start, std::int64_t count) {
  std::int64_t seen = 0;
  for (const Ledger& ledger : ledgers_) seen = std::max(seen, ledger.seen);
  if (start < 0 || count < 0 || count > seen - start) {
    refuse("cannot remove ", count, " tokens from position ", start,
           " on; pass a range within the ", seen, " tokens seen");
  }
  drop(std::vector(ledgers_.size(), std::pair(start, start + count)));
}

void KVCache::compact_to_windows(std::span<const std::int64_t> targets) {
  if (targets.size() != stores_.size()) {
    refuse("there are ", targets.size(), " targets, but the cache has ", stores_.size(),
           " layers; pass one for each");
  }
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges(ledgers_.size());
  for (int i = 0; i < std::ssize(targets); ++i) {
    if (targets[i] < 0) refuse("targets[", i, "] is ", targets[i], "; pass rows, or 0 to skip it");
    if (!owners_[i] || targets[i] == 0 || targets[i] >= rows_held(i)) continue;
    ranges[store_of(i)] = {0, positions(i)[rows_held(i) - targets[i]]};
  }
  drop(ranges);
}

void KVCache::reset() {
  sequence_ = cache_.sequence();
  for (Ledger& ledger : ledgers_) ledger = {};
}

std::int64_t KVCache::rows_held(int layer) const {
  const Ledger& ledger = ledgers_[store_of(layer)];
  return std::ssize(ledger.sinks) + std::ssize(ledger.others);
}

std::int64_t KVCache::tokens_seen(int layer) const { return ledgers_[store_of(layer)].seen; }

std::vector<std::int64_t> KVCache::positions(int layer) const {
  const Ledger& ledger = ledgers_[store_of(layer)];
  std::vector<std::int64_t> all = ledger.sinks;
  all.insert(all.end(), ledger.others.begin(), ledger.others.end());
  return all;
}

void KVCache::read(int layer, const MutableTensor& keys, const MutableTensor& values) const {
  const int store = store_of(layer);
  const detail::LayerRef ref = Access::state(sequence_).layer(store);
  const int dim = ref.config.format.keys.dim;
  const std::int64_t rows = rows_held(layer);
  detail::check_output("keys", keys, {rows, ref.config.heads, dim}, kAxes);
  detail::check_output("values", values, {rows, ref.config.heads, dim}, kAxes);
  const auto write = [&](const std::vector<float>& from, std::int64_t index,
                         const MutableTensor& to, std::int64_t row, int head) {
    // Rounding can carry a row that was stored as float16 just past the end of its range.
    constexpr float kLargest = 65504;
    detail::FloatRow floats;
    floats.load(ref.runtime.kernels,
                ops::Array::contiguous(&from[index * dim], ops::Element::kFloat32, {dim}));
    for (int i = 0; i < dim; ++i)
      floats.values[i] = std::clamp(floats.values[i], -kLargest, kLargest);
    ref.runtime.kernels.store_row(floats.values.data(), dim, detail::row_of(to, row, head),
                                  to.dtype, to.strides[2]);
  };
  for (int head = 0; head < ref.config.heads; ++head) {
    const Tokens tokens = sequence_.read(store, head);
    // After the sinks, the core may show one more row, which only its newest query could see.
    const std::int64_t spare = std::ssize(tokens.positions) - rows;
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t index = row < std::ssize(ledgers_[store].sinks) ? row : row + spare;
      write(tokens.keys, index, keys, row, head);
      write(tokens.values, index, values, row, head);
    }
  }
}

Int8Rows KVCache::export_int8(int layer) const {
  using ops::Element;
  const LayerOptions& shape = cache_.options().layers[store_of(layer)];
  const std::int64_t rows = rows_held(layer);
  const std::int64_t heads = shape.kv_heads;
  const std::int64_t dim = shape.head_dim;
  const std::int64_t groups = detail::ceil_div(dim, Int8Rows::kGroup);
  std::vector<float> keys(rows * heads * dim);
  std::vector<float> values(keys.size());
  read(layer, MutableTensor::contiguous(keys.data(), DType::kFloat32, rows, heads, dim),
       MutableTensor::contiguous(values.data(), DType::kFloat32, rows, heads, dim));

  const auto quantize = [&](const std::vector<float>& floats, std::vector<std::int8_t>& codes,
                            std::vector<float>& scales) {
    codes.resize(floats.size());
    scales.resize(rows * heads * groups);
    ops::quantize_int8(
        ops::Array::contiguous(floats.data(), Element::kFloat32, {rows * heads, dim}),
        Int8Rows::kGroup,
        ops::MutableArray::contiguous(codes.data(), Element::kInt8, {rows * heads, dim}),
        ops::MutableArray::contiguous(scales.data(), Element::kFloat32, {rows * heads, groups}), {},
        {cache_.options().threads, cache_.options().parallel_for});
  };
  Int8Rows result;
  quantize(keys, result.keys, result.key_scales);
  quantize(values, result.values, result.value_scales);
  return result;
}

}  // namespace tightkv::cactus
