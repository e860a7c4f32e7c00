#include "cells/batch.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "formats/dtype.h"

namespace tightkv::llama {
namespace {

using detail::row_of;
using detail::slice_of;

// Bounds the copy that scattered cells need.
constexpr std::size_t kCellsPerAppend = 512;

bool fuses(const Step& step) { return step.causal && step.appended.size() >= step.queries.size(); }

bool consecutive(std::span<const int> numbers) {
  return std::adjacent_find(numbers.begin(), numbers.end(),
                            [](int a, int b) { return b != a + 1; }) == numbers.end();
}

template <class From>
void copy_query(const BasicTensor<From>& from, std::int64_t from_query, const MutableTensor& to,
                std::int64_t to_query) {
  for (std::int64_t head = 0; head < to.shape[1]; ++head) {
    std::memcpy(row_of(to, to_query, head), row_of(from, from_query, head),
                sizeof(float) * to.shape[2]);
  }
}

template <class Void>
MutableTensor room_for(std::int64_t queries, const BasicTensor<Void>& like,
                       std::vector<float>& storage) {
  storage.resize(queries * like.shape[1] * like.shape[2]);
  return MutableTensor::contiguous(storage.data(), DType::kFloat32, queries, like.shape[1],
                                   like.shape[2]);
}

}  // namespace

Batch::Batch(std::vector<Step> steps, CellTable& cells, const LayerPools& pools)
    : steps_(std::move(steps)), cells_(cells), pools_(pools), appended_(cells.layers()) {
  for (const Step& step : steps_) {
    std::vector<Entry>& entries = step.strand->entries;
    const std::size_t needed = entries.size() + step.appended.size();
    if (needed > entries.capacity()) entries.reserve(needed + needed / 2);
    if (!fuses(step)) continue;
    fused_queries_.insert(fused_queries_.end(), step.queries.begin(), step.queries.end());
    fused_cells_.insert(fused_cells_.end(), step.appended.end() - std::ssize(step.queries),
                        step.appended.end());
    fused_lengths_.push_back(std::ssize(step.queries));
  }
}

template <class Call>
void Batch::with_queries(std::span<const int> queries, const Tensor& q, const MutableTensor& out,
                         const Call& call) {
  const std::int64_t count = std::ssize(queries);
  if (consecutive(queries)) {
    return call(slice_of(q, queries.front(), count), slice_of(out, queries.front(), count));
  }
  const MutableTensor own_q = room_for(count, q, gathered_queries_);
  const MutableTensor own_out = room_for(count, out, gathered_output_);
  for (std::int64_t i = 0; i < count; ++i) copy_query(q, queries[i], own_q, i);
  call(Tensor{own_q.data, own_q.dtype, own_q.shape, own_q.strides}, own_out);
  for (std::int64_t i = 0; i < count; ++i) copy_query(own_out, i, out, queries[i]);
}

std::optional<MaskId> Batch::add_mask(std::vector<Run> runs) {
  if (later_masks_.size() == std::numeric_limits<std::underlying_type_t<MaskId>>::max())
    return std::nullopt;
  std::vector<Prefix> prefixes;
  for (Run& run : runs) {
    std::vector<bool> seen(cells_.size());
    for (const Cell cell : run.seen) seen.at(cell) = true;
    const std::size_t before = prefixes.size();
    for (const Step& step : steps_) {
      if (const auto length = length_holding(step, seen, run.seen.size())) {
        prefixes.push_back({step.strand, *length, std::move(run.queries)});
        break;
      }
    }
    if (prefixes.size() == before) return std::nullopt;
  }
  later_masks_.push_back(std::move(prefixes));
  return static_cast<MaskId>(later_masks_.size());
}

std::optional<std::int64_t> Batch::length_holding(const Step& step, const std::vector<bool>& seen,
                                                  std::size_t count) const {
  const std::vector<Entry>& entries = step.strand->entries;
  const std::size_t old = std::min(count, entries.size());
  if (count - old > (settled_ ? 0 : step.appended.size())) return std::nullopt;
  for (std::size_t i = 0; i < count; ++i) {
    if (!seen[i < old ? entries[i].cell : step.appended[i - old]]) return std::nullopt;
  }
  return (old == 0 ? 0 : entries[old - 1].position + 1) + static_cast<std::int64_t>(count - old);
}

void Batch::attend(int layer, MaskId mask, const Tensor& q, const MutableTensor& out,
                   AttendOptions options) {
  const bool fusing = !appended_[layer] && mask == MaskId::kPlanned && !fused_queries_.empty();
  if (!appended_[layer]) {
    for (const Step& step : steps_)
      append(layer, step, fusing && fuses(step) ? step.queries.size() : 0);
    if (fusing) append_and_attend(layer, q, out, options);
    appended_[layer] = true;
  }
  if (mask == MaskId::kPlanned) {
    for (const Step& step : steps_) {
      if (fusing && fuses(step)) continue;
      options.causal = step.causal;
      attend_only(step.strand->sequence(layer), step.queries, q, out, options);
    }
    return;
  }
  options.causal = false;
  for (const Prefix& prefix : later_masks_[static_cast<std::size_t>(mask) - 1]) {
    Sequence start = prefix.strand->sequence(layer).fork();
    start.truncate(prefix.length);
    attend_only(start, prefix.queries, q, out, options);
  }
}

void Batch::append(int layer, const Step& step, std::size_t held_back) {
  std::optional<Sequence>& slot = step.strand->sequences[layer];
  Sequence& sequence = slot ? *slot : slot.emplace(pools_.cache(layer).sequence());
  if (sequence.length() > step.strand->length()) sequence.truncate(step.strand->length());
  std::span<const Cell> rest(step.appended.data(), step.appended.size() - held_back);
  while (!rest.empty()) {
    const std::span<const Cell> cells = rest.first(std::min(rest.size(), kCellsPerAppend));
    sequence.append(0, staged_rows({layer, kKeys}, cells), staged_rows({layer, kValues}, cells));
    rest = rest.subspan(cells.size());
  }
}

void Batch::append_and_attend(int layer, const Tensor& q, const MutableTensor& out,
                              const AttendOptions& options) {
  std::vector<Sequence*> sequences;
  for (const Step& step : steps_) {
    if (fuses(step)) sequences.push_back(&step.strand->sequence(layer));
  }
  with_queries(fused_queries_, q, out, [&](const Tensor& own_q, const MutableTensor& own_out) {
    pools_.cache(layer).attend(0, sequences, own_q, staged_rows({layer, kKeys}, fused_cells_),
                               staged_rows({layer, kValues}, fused_cells_), fused_lengths_, own_out,
                               options);
  });
}

void Batch::attend_only(const Sequence& sequence, std::span<const int> queries, const Tensor& q,
                        const MutableTensor& out, const AttendOptions& options) {
  const std::int64_t length = sequence.length();
  with_queries(queries, q, out, [&](const Tensor& own_q, const MutableTensor& own_out) {
    const std::int64_t count = own_q.shape[0];
    if (length == 0) {
      std::memset(own_out.data, 0, sizeof(float) * count * own_out.strides[0]);
      return;
    }
    // A call takes no more queries than there are tokens. A causal run never has more.
    for (std::int64_t first = 0; first < count; first += length) {
      const std::int64_t taken = std::min(length, count - first);
      sequence.attend(0, slice_of(own_q, first, taken), slice_of(own_out, first, taken), options);
    }
  });
}

Tensor Batch::staged_rows(Part part, std::span<const Cell> cells) {
  const std::byte* rows = cells_.row(part, cells.front());
  if (!consecutive(cells)) {
    const std::size_t row_bytes = cells_.row_bytes(part);
    std::vector<std::byte>& copy = gathered_rows_[part.side];
    copy.resize(cells.size() * row_bytes);
    for (std::size_t i = 0; i < cells.size(); ++i) {
      std::memcpy(&copy[i * row_bytes], cells_.row(part, cells[i]), row_bytes);
    }
    rows = copy.data();
  }
  return pools_.tensor<const void>(part, rows, std::ssize(cells));
}

bool Batch::complete() const {
  const std::span<const int> layers = pools_.layers();
  return settled_ ||
         std::all_of(layers.begin(), layers.end(), [&](int layer) { return appended_[layer]; }) ||
         std::all_of(steps_.begin(), steps_.end(),
                     [](const Step& step) { return step.appended.empty(); });
}

void Batch::settle() noexcept {
  settled_ = true;
  for (const Step& step : steps_) {
    auto position = static_cast<std::int32_t>(step.strand->length());
    for (const Cell cell : step.appended) {
      step.strand->entries.push_back({cell, position++, cells_.stamp(cell)});
      cells_.unstage(cell);
    }
  }
}

}  // namespace tightkv::llama
