#include "cells/mask.h"

#include <algorithm>
#include <cstring>

namespace tightkv::llama {
namespace {

/// Finds the runs of one mask, whose entries have the bits of `Word`.
template <class Word>
class RunFinder {
 public:
  RunFinder(const Mask& mask, std::span<const Cell> written, std::vector<Run>& runs)
      : mask_(mask), written_(written), runs_(runs) {}

  void find(int first_query) {
    for (int row = 0; row < mask_.queries; ++row) {
      const int query = first_query + row;
      const End end{runs_.size(), entries(row), count_seen(entries(row))};
      if (repeat(end, query) || extend(end, query)) continue;
      if (slides(end, query) && ++slides_ >= kMostSlides) throw sliding_window();
      start(end, query);
    }
  }

 private:
  static constexpr Word kHidden = sizeof(Word) == 2 ? Word{0xfc00} : static_cast<Word>(0xff800000);
  static constexpr Word kMagnitude = static_cast<Word>(~Word{}) >> 1;

  /// The last row of a run so far.
  struct End {
    std::size_t run;
    const Word* entries;
    int seen;
  };

  [[nodiscard]] const Word* entries(int row) const {
    return reinterpret_cast<const Word*>(mask_.data + row * mask_.row_bytes);
  }

  [[nodiscard]] int count_seen(const Word* row) const {
    int seen = 0;
    int hidden = 0;
    for (int column = 0; column < mask_.columns; ++column) {
      seen += (row[column] & kMagnitude) == 0 ? 1 : 0;
      hidden += row[column] == kHidden ? 1 : 0;
    }
    if (seen + hidden == mask_.columns) return seen;
    throw Unservable("the attention mask adds a bias, such as ALiBi's",
                     "use a model with rotary positions");
  }

  [[nodiscard]] bool same_from(int column, const Word* a, const Word* b) const {
    return std::memcmp(a + column, b + column, sizeof(Word) * (mask_.columns - column)) == 0;
  }

  /// Joins the query before, if both see the same.
  bool repeat(const End& end, int query) {
    if (ends_.empty()) return false;
    const End& last = ends_.back();
    Run& run = runs_[last.run];
    if (!run.added.empty() || last.seen != end.seen || !same_from(0, last.entries, end.entries)) {
      return false;
    }
    run.queries.push_back(query);
    return true;
  }

  /// Joins a causal run whose last query sees the same, but for this one's own cell.
  bool extend(const End& end, int query) {
    if (written_.empty()) return false;
    for (auto last = ends_.rbegin(); last != ends_.rend(); ++last) {
      Run& run = runs_[last->run];
      if (last->seen == 0 || last->seen + 1 != end.seen || !run.causal()) continue;
      const int column = first_difference(last->entries, end.entries);
      if (mask_.cell(column) != written_[query] ||
          !same_from(column + 1, last->entries, end.entries)) {
        continue;
      }
      run.queries.push_back(query);
      run.added.push_back(written_[query]);
      *last = {last->run, end.entries, end.seen};
      std::rotate(ends_.rbegin(), last, last + 1);
      return true;
    }
    return false;
  }

  /// There is one. Blocks are compared first, as memcmp is many times as fast as a loop.
  [[nodiscard]] int first_difference(const Word* a, const Word* b) const {
    constexpr int kBlock = 256;
    int column = 0;
    while (column + kBlock < mask_.columns &&
           std::memcmp(a + column, b + column, sizeof(Word) * kBlock) == 0) {
      column += kBlock;
    }
    while (a[column] == b[column]) ++column;
    return column;
  }

  /// Whether the query sees the one before it, but not all that that one saw.
  [[nodiscard]] bool slides(const End& end, int query) const {
    if (ends_.empty() || written_.empty()) return false;
    bool follows = false;
    bool loses = false;
    for (int column = 0; column < mask_.columns; ++column) {
      const bool seen = end.entries[column] != kHidden;
      follows = follows || (seen && mask_.cell(column) == written_[query - 1]);
      loses = loses || (!seen && ends_.back().entries[column] != kHidden);
    }
    return follows && loses;
  }

  void start(const End& end, int query) {
    Run& run = runs_.emplace_back();
    run.queries.push_back(query);
    run.seen.reserve(end.seen);
    for (int column = 0; column < mask_.columns; ++column) {
      if (end.entries[column] != kHidden) run.seen.push_back(mask_.cell(column));
    }
    ends_.push_back(end);
  }

  const Mask& mask_;
  std::span<const Cell> written_;
  std::vector<Run>& runs_;
  std::vector<End> ends_;  // That of the query before comes last.
  int slides_ = 0;
};

}  // namespace

Unservable sliding_window() {
  return Unservable("they attend through a sliding window",
                    "that keeps them small, so nothing need change");
}

std::vector<Run> find_runs(std::span<const Mask> masks, std::span<const Cell> written) {
  std::vector<Run> runs;
  int first_query = 0;
  for (const Mask& mask : masks) {
    if (mask.dtype == DType::kFloat32) {
      RunFinder<std::uint32_t>(mask, written, runs).find(first_query);
    } else {
      RunFinder<std::uint16_t>(mask, written, runs).find(first_query);
    }
    first_query += mask.queries;
  }
  return runs;
}

}  // namespace tightkv::llama
