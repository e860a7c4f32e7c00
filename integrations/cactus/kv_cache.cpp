// Cactus's window counts rows, and the core's counts positions. They agree because a removal closes
// its gap, so the core's positions are row numbers. The gaps lead back to the caller's positions.
#include "arrays/checks.h"
#include "cache/one_layer.h"
#include "cactus/options.h"
#include "common/errors.h"
#include "tightkv/cactus.h"
#include "tightkv/ops.h"

namespace tightkv::cactus {

using detail::PositionRange;
using detail::refuse;

namespace {

using Gap = std::pair<std::int64_t, std::int64_t>;

constexpr std::string_view kAxes = "[rows, kv_heads, head_dim]";

std::int64_t position_of(std::span<const Gap> gaps, std::int64_t row) {
  for (const auto& [start, stop] : gaps) row += row >= start ? stop - start : 0;
  return row;
}

/// The row at `position`, or the first after it.
std::int64_t row_at(std::span<const Gap> gaps, std::int64_t position) {
  std::int64_t row = position;
  for (const auto& [start, stop] : gaps) row -= std::clamp(position, start, stop) - start;
  return row;
}

/// Removes some rows after the sinks, and notes the gap, which takes in those that it touches.
void close_up(Sequence& sequence, int store, const PositionRange& rows, std::vector<Gap>& gaps) {
  if (rows.size() <= 0) return;
  detail::remove_from_layer(sequence, store, rows.start, rows.stop, true);
  const Gap added{position_of(gaps, rows.start - 1) + 1, position_of(gaps, rows.stop)};
  std::erase_if(
      gaps, [&](const Gap& gap) { return gap.first >= added.first && gap.second <= added.second; });
  gaps.insert(std::upper_bound(gaps.begin(), gaps.end(), added), added);
}

/// The oldest row, sinks aside, that the next query sees. The core frees older ones a little late.
std::int64_t window_start(const LayerOptions& layer, std::int64_t length) {
  return std::max(*layer.sinks, layer.window ? length + 1 - *layer.window : 0);
}

/// The runs of rows that count as held.
std::vector<PositionRange> rows_of(const Cache& cache, const Sequence& sequence, int store) {
  const LayerOptions& layer = cache.options().layers[store];
  const std::int64_t length = sequence.length(store);
  std::vector<PositionRange> runs;
  for (const PositionRange& run : detail::runs_held(sequence, store, 0)) {
    runs.push_back({run.start, std::min(run.stop, *layer.sinks)});
    runs.push_back({std::max(run.start, window_start(layer, length)), run.stop});
  }
  std::erase_if(runs, [](const PositionRange& run) { return run.size() <= 0; });
  return runs;
}

/// Checks one side of a graph step, and returns its new rows.
Tensor new_rows(const KVCache& cache, int layer, const LayerOptions& shape, std::string_view name,
                const Tensor& given, std::int64_t tokens) {
  const std::int64_t rows = given.shape[0];
  if (rows < tokens || (rows != tokens && rows - tokens != cache.rows_held(layer))) {
    refuse(name, " has ", rows, " rows; pass the ", tokens, " new ones, alone or after the ",
           cache.rows_held(layer), " held");
  }
  detail::check_array(name, given, {{rows, shape.kv_heads, shape.head_dim}, kAxes});
  const Tensor step = detail::slice_of(given, rows - tokens, tokens);
  check_values(detail::active_kernels(), name, step, DType::kFloat16);
  return step;
}

}  // namespace

KVCache::KVCache(const Options& options)
    : cache_(detail::core_options(options)),
      sequence_(cache_.sequence()),
      gaps_(cache_.options().layers.size()) {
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
  detail::attend_without_storing(sequence_, store_of(layer), q, step.keys, step.values, out,
                                 options);
}

void KVCache::update_from_graph(std::span<const Rows> layers, std::int64_t tokens) {
  if (layers.size() != stores_.size()) {
    refuse("the step has ", layers.size(), " layers, but the cache has ", stores_.size(),
           "; pass an entry for each");
  }
  if (tokens < 0) refuse("tokens is ", tokens, "; pass the number of new tokens, 0 or more");
  detail::Scratch scratch;
  const std::span<Rows> steps = scratch.span<Rows>(gaps_.size());
  for (int i = 0; i < std::ssize(layers); ++i) {
    if (!owners_[i]) continue;
    const LayerOptions& shape = cache_.options().layers[store_of(i)];
    const std::string entry = "layers[" + std::to_string(i) + "].";
    steps[store_of(i)] = {new_rows(*this, i, shape, entry + "keys", layers[i].keys, tokens),
                          new_rows(*this, i, shape, entry + "values", layers[i].values, tokens)};
  }
  for (int store = 0; store < std::ssize(steps); ++store) {
    sequence_.append(store, steps[store].keys, steps[store].values);
  }
}

void KVCache::update_from_npu(int layer, const Rows& chunk) {
  const int store = store_of(layer);
  if (!owners_[layer]) refuse("layer ", layer, " shares another layer's rows; update that one");
  sequence_.append(store, chunk.keys, chunk.values);
}

/// `ranges` has positions [first, second) for each of the core's layers.
void KVCache::drop(std::span<const std::pair<std::int64_t, std::int64_t>> ranges) {
  Sequence edited = sequence_.fork();  // So that a failure in one layer changes none.
  std::vector<Gaps> gaps = gaps_;
  for (int store = 0; store < std::ssize(gaps); ++store) {
    const LayerOptions& layer = cache_.options().layers[store];
    const std::int64_t length = edited.length(store);
    const std::int64_t start = std::min(row_at(gaps[store], ranges[store].first), length);
    const std::int64_t stop = std::min(row_at(gaps[store], ranges[store].second), length);
    if (start == stop) continue;
    // No other row takes the place of a sink, and none that has left the window comes back.
    if (start < *layer.sinks) {
      detail::remove_from_layer(edited, store, start, std::min(stop, *layer.sinks), false);
    }
    const std::int64_t oldest = window_start(layer, length);
    close_up(edited, store, {std::max(start, oldest), stop}, gaps[store]);
    close_up(edited, store, {*layer.sinks, oldest}, gaps[store]);
  }
  sequence_ = std::move(edited);
  gaps_ = std::move(gaps);
}

void KVCache::remove_token_range(std::int64_t start, std::int64_t count) {
  std::int64_t seen = 0;
  for (int i = 0; i < std::ssize(owners_); ++i)
    seen = std::max(seen, owners_[i] ? tokens_seen(i) : 0);
  if (start < 0 || count < 0 || count > seen - start) {
    refuse("cannot remove ", count, " tokens from position ", start,
           " on; pass a range within the ", seen, " tokens seen");
  }
  drop(std::vector(gaps_.size(), std::pair(start, start + count)));
}

void KVCache::compact_to_windows(std::span<const std::int64_t> targets) {
  if (targets.size() != stores_.size()) {
    refuse("there are ", targets.size(), " targets, but the cache has ", stores_.size(),
           " layers; pass one for each");
  }
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges(gaps_.size());
  for (int i = 0; i < std::ssize(targets); ++i) {
    if (targets[i] < 0) refuse("targets[", i, "] is ", targets[i], "; pass rows, or 0 to skip it");
    if (!owners_[i] || targets[i] == 0 || targets[i] >= rows_held(i)) continue;
    ranges[store_of(i)] = {0, positions(i)[rows_held(i) - targets[i]]};
  }
  drop(ranges);
}

void KVCache::reset() {
  sequence_ = cache_.sequence();
  for (Gaps& gaps : gaps_) gaps.clear();
}

std::int64_t KVCache::rows_held(int layer) const {
  std::int64_t rows = 0;
  for (const PositionRange& run : rows_of(cache_, sequence_, store_of(layer))) rows += run.size();
  return rows;
}

std::int64_t KVCache::tokens_seen(int layer) const {
  const int store = store_of(layer);
  return position_of(gaps_[store], sequence_.length(store));
}

std::vector<std::int64_t> KVCache::positions(int layer) const {
  const int store = store_of(layer);
  std::vector<std::int64_t> all;
  for (const PositionRange& run : rows_of(cache_, sequence_, store)) {
    for (auto row = run.start; row < run.stop; ++row) all.push_back(position_of(gaps_[store], row));
  }
  return all;
}

void KVCache::read(int layer, const MutableTensor& keys, const MutableTensor& values) const {
  const int store = store_of(layer);
  const LayerOptions& sizes = cache_.options().layers[store];
  const detail::Shape shape{{rows_held(layer), sizes.kv_heads, sizes.head_dim}, kAxes};
  detail::check_destination("keys", keys, shape);
  detail::check_destination("values", values, shape);
  std::int64_t done = 0;
  for (const PositionRange& run : rows_of(cache_, sequence_, store)) {
    sequence_.read_range(store, run.start, detail::slice_of(keys, done, run.size()),
                         detail::slice_of(values, done, run.size()));
    done += run.size();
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

  const auto quantize = [&](std::vector<float>& floats, std::vector<std::int8_t>& codes,
                            std::vector<float>& scales) {
    // Rounding can carry a row that was stored as float16 just past the end of its range.
    constexpr float kLargest = 65504;
    for (float& value : floats) value = std::clamp(value, -kLargest, kLargest);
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
