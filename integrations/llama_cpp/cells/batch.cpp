#include "cells/batch.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "cache/sights.h"
#include "cells/token_rows.h"

namespace tightkv::llama {
namespace {

bool fuses(const Step& step) {
  return !step.rows.empty() && step.rows.size() == step.queries.size();
}

template <class T>
void extend(std::vector<T>& list, const std::vector<T>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

/// Calls `call(q, out)` with these queries alone.
template <class Call>
void with_queries(std::span<const int> queries, const Tensor& q, const MutableTensor& out,
                  const Call& call) {
  detail::Scratch scratch;
  const Tensor own_q = select_tokens(q, queries, scratch);
  if (consecutive(queries))
    return call(own_q, detail::slice_of(out, queries.front(), std::ssize(queries)));
  const MutableTensor own_out = room_for(std::ssize(queries), out, scratch);
  call(own_q, own_out);
  for (std::int64_t i = 0; i < std::ssize(queries); ++i)
    copy_token(read_only(own_out), i, out, queries[i]);
}

void fill_query(const MutableTensor& out, std::int64_t query, float value) {
  const std::span<float> numbers = numbers_of(out, query);
  std::fill(numbers.begin(), numbers.end(), value);
}

/// Adds a step that only reads, as part of the one before it if one call can serve both.
void add_reading(std::vector<Step>& steps, Step step) {
  Step* last = steps.empty() ? nullptr : &steps.back();
  if (last == nullptr || last->strand != step.strand || step.strand == nullptr ||
      last->sights.back().oldest > step.sights.front().oldest ||
      last->sights.back().newest > step.sights.front().newest) {
    return steps.push_back(std::move(step));
  }
  extend(last->queries, step.queries);
  extend(last->sights, step.sights);
}

}  // namespace

Batch::Batch(std::span<const NewToken> tokens, const Cache& cache, CellTable& cells,
             Strands& strands, Staging& staging)
    : cache_(cache),
      cells_(cells),
      strands_(strands),
      staging_(staging),
      appended_(layers_of(cache), tokens.empty()),
      layers_missing_(tokens.empty() ? 0 : layers_of(cache)) {
  for (const NewToken& token : tokens) {
    cells.reserve(token.cell);
    written_.push_back(token.cell);
  }
  for (int row = 0; row < std::ssize(tokens); ++row)
    cells.fill(tokens[row].cell, tokens[row].token).index = row;
}

Batch::~Batch() {
  if (!complete()) {
    for (const Cell cell : written_) cells_.forget(cell, cell + 1);
    for (std::size_t i = 0; planned() && i < masks_.front().size(); ++i) {
      const Step& step = masks_.front()[i];
      if (step.rows.empty()) continue;
      step.strand->entries.resize(step.held);
      step.strand->overlong = true;
    }
  }
  staging_.release_all();
  for (Strand& strand : strands_) strand.in_use = false;
  strands_.settle();
}

MaskId Batch::add_mask(std::span<const Mask> masks) {
  std::vector<Run> runs = find_runs(masks, cells_);
  if (!complete() && !planned()) {
    plan(std::move(runs));
    return 0;
  }
  Steps steps;
  for (Run& run : runs) {
    std::optional<Step> step = plan_reading(std::move(run), complete(), strands_, cells_);
    if (!step) throw Unservable("their masks differ");
    add_reading(steps, std::move(*step));
  }
  masks_.push_back(std::move(steps));
  return masks_.size() - 1;
}

void Batch::plan(std::vector<Run> runs) {
  strands_.tidy(false);
  Steps steps;
  std::vector<bool> seen(written_.size());
  for (Run& run : runs) {
    for (const int row : run.rows) seen[row] = true;
    if (run.rows.empty()) {
      steps.push_back(
          *plan_reading(std::move(run), true, strands_, cells_));  // NOLINT(*-optional-access)
    } else {
      const int stream = cells_.stream_of(written_[run.rows.front()]);
      steps.push_back(plan_append(std::move(run), stream, strands_, cells_));
    }
  }
  // Tokens that no query sees, as a draft model may write them.
  for (int row = 0; row < std::ssize(written_); ++row) {
    if (seen[row]) continue;
    const int stream = cells_.stream_of(written_[row]);
    if (steps.empty() || !steps.back().queries.empty() || steps.back().strand->stream != stream) {
      Strand& spare = strands_.splice(stream, {});
      spare.in_use = spare.spare = true;
      steps.emplace_back().strand = &spare;
    }
    steps.back().rows.push_back(row);
  }
  strands_.settle();

  for (const Step& step : steps) {
    if (step.rows.empty()) continue;
    std::vector<Entry>& entries = step.strand->entries;
    const std::size_t needed = entries.size() + step.rows.size();
    if (needed > entries.capacity()) entries.reserve(needed + needed / 2);
    if (!fuses(step)) continue;
    fused_.sequences.push_back(&step.strand->sequence);
    fused_.lengths.push_back(std::ssize(step.rows));
    extend(fused_.queries, step.queries);
    extend(fused_.rows, step.rows);
    extend(fused_.sights, step.sights);
  }
  for (const Step& step : masks_.emplace_back(std::move(steps))) enter(step);
}

/// A token of several sequences is at home in the first, whose query it is.
void Batch::enter(const Step& step) noexcept {
  for (const int row : step.rows) {
    const Cell cell = written_[row];
    if (cells_[cell].home == nullptr) cells_.set_home(cell, step.strand, step.strand->size());
    step.strand->entries.push_back({cell, cells_[cell].stamp});
  }
}

template <class Test>
void Batch::append(int layer, const Test& left_out) {
  for (const Step& step : masks_.front()) {
    if (step.rows.empty() || left_out(step) || step.strand->sequence.length(layer) != step.held)
      continue;
    detail::Scratch scratch;
    step.strand->sequence.append(
        layer, select_tokens(read_only(staging_.rows({layer, kKeys})), step.rows, scratch),
        select_tokens(read_only(staging_.rows({layer, kValues})), step.rows, scratch));
  }
}

void Batch::mark_appended(int layer) noexcept {
  appended_[layer] = true;
  --layers_missing_;
  staging_.release(layer);
}

bool Batch::zero_rows_that_are_not_finite(int layer) {
  bool found = false;
  for (const Side side : {kKeys, kValues}) {
    const MutableTensor rows = staging_.rows({layer, side});
    for (std::int64_t row = 0; row < rows.shape[0]; ++row) {
      if (!zero_if_not_finite(rows, row)) continue;
      cells_.set_not_finite(written_[row]);
      found = true;
    }
  }
  return found;
}

bool Batch::fully_written() const {
  for (int layer = 0; layer < std::ssize(appended_); ++layer) {
    if (!appended_[layer] && !(staging_.has({layer, kKeys}) && staging_.has({layer, kValues})))
      return false;
  }
  return true;
}

void Batch::flush() {
  if (!complete() && !planned()) plan({});
  for (int layer = 0; layer < std::ssize(appended_); ++layer) {
    if (appended_[layer]) continue;
    zero_rows_that_are_not_finite(layer);
    append(layer, [](const Step&) { return false; });
    mark_appended(layer);
  }
}

void Batch::attend(int layer, MaskId mask, const Tensor& q, const MutableTensor& out,
                   const AttendOptions& options) {
  try {
    attend_finite(layer, mask, q, out, options);
  } catch (const std::invalid_argument&) {
    // The core refuses numbers that are not finite. They must spoil only their own sequence.
    detail::Scratch scratch;
    const MutableTensor finite_q = room_for(q.shape[0], q, scratch);
    std::vector<std::int64_t> spoilt;
    for (std::int64_t query = 0; query < q.shape[0]; ++query) {
      copy_token(q, query, finite_q, query);
      if (zero_if_not_finite(finite_q, query)) spoilt.push_back(query);
    }
    if (!zero_rows_that_are_not_finite(layer) && spoilt.empty()) throw;
    attend_finite(layer, mask, read_only(finite_q), out, options);
    for (const std::int64_t query : spoilt)
      fill_query(out, query, std::numeric_limits<float>::quiet_NaN());
  }
  if (!cells_.all_finite()) spoil_what_sees_no_number(masks_[mask], out);
}

void Batch::attend_finite(int layer, MaskId mask, const Tensor& q, const MutableTensor& out,
                          const AttendOptions& options) {
  const bool fusing = !appended_[layer] && mask == 0 && !fused_.queries.empty();
  const auto is_fused = [&](const Step& step) { return fusing && fuses(step); };
  if (!appended_[layer]) {
    append(layer, is_fused);
    if (fusing) {
      detail::Scratch scratch;
      const Tensor k =
          select_tokens(read_only(staging_.rows({layer, kKeys})), fused_.rows, scratch);
      const Tensor v =
          select_tokens(read_only(staging_.rows({layer, kValues})), fused_.rows, scratch);
      with_queries(fused_.queries, q, out, [&](const Tensor& own_q, const MutableTensor& own_out) {
        detail::append_and_attend_within(cache_, layer, fused_.sequences, own_q, k, v,
                                         fused_.lengths, fused_.sights, own_out, options);
      });
    }
    mark_appended(layer);
  }
  for (const Step& step : masks_[mask]) {
    if (is_fused(step) || step.queries.empty()) continue;
    if (step.strand == nullptr) {
      for (const int query : step.queries) fill_query(out, query, 0);
      continue;
    }
    with_queries(step.queries, q, out, [&](const Tensor& own_q, const MutableTensor& own_out) {
      detail::attend_within(step.strand->sequence, layer, own_q, step.sights, own_out, options);
    });
  }
}

void Batch::spoil_what_sees_no_number(const Steps& steps, const MutableTensor& out) const {
  for (const Step& step : steps) {
    std::int64_t next = 0;  // No entry from the query's oldest to this one is spoilt.
    for (std::size_t i = 0; i < step.sights.size(); ++i) {
      const auto [oldest, newest] = step.sights[i];
      next = std::max(next, oldest);
      while (next <= newest && !cells_[step.strand->entries[next].cell].not_finite) ++next;
      if (next <= newest) fill_query(out, step.queries[i], std::numeric_limits<float>::quiet_NaN());
    }
  }
}

}  // namespace tightkv::llama
