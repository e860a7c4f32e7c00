#include "cells/planner.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

namespace tightkv::llama {
namespace {

/// Finds where a run's held tokens are. Most are in the home of the newest, as the last batch left
/// them.
class Locator {
 public:
  Locator(const Run& run, const CellTable& cells) : run_(run), cells_(cells) {
    const auto [lowest, highest] = std::minmax_element(run.held.begin(), run.held.end());
    first_ = *lowest;
    leaves_.resize(*highest - first_ + 1);
    const CellState* newest = &cells[first_];
    for (const Cell cell : run.held) {
      leaves_[cell - first_] = kStays;
      if (cells[cell].stamp > newest->stamp) newest = &cells[cell];
    }
    for (const auto& [cell, query] : run.leaving) leaves_[cell - first_] = query;
    main_ = newest->home;
  }

  [[nodiscard]] Strand& main() const { return *main_; }

  /// In the order that the run needs. Call it once.
  std::vector<Span> spans() {
    std::size_t found = 0;
    for (std::int32_t index = 0; index < main_->size(); ++index) {
      const Entry& entry = main_->entries[index];
      if (!is_missing(entry.cell) || !cells_.live(entry)) continue;
      take(entry.cell, *main_, index);
      ++found;
    }
    if (found != run_.held.size()) take_the_rest();
    sort_pieces();
    std::vector<Span> spans;
    for (const Piece& piece : pieces_) {
      if (!spans.empty() && spans.back().strand == piece.span.strand &&
          spans.back().stop == piece.span.start) {
        spans.back().stop = piece.span.stop;
      } else {
        spans.push_back(piece.span);
      }
    }
    return spans;
  }

 private:
  static constexpr std::int32_t kStays = std::numeric_limits<std::int32_t>::max();

  /// Tokens that leave together.
  struct Piece {
    Span span;
    std::int32_t leaves;
    const CellState* first;
  };

  [[nodiscard]] bool is_missing(Cell cell) const {
    return static_cast<std::size_t>(cell - first_) < leaves_.size() && leaves_[cell - first_] != 0;
  }

  void take(Cell cell, Strand& strand, std::int32_t index) {
    const std::int32_t leaves = std::exchange(leaves_[cell - first_], 0);
    const Piece* last = pieces_.empty() ? nullptr : &pieces_.back();
    if (last == nullptr || last->span.stop != index || last->span.strand != &strand ||
        last->leaves != leaves) {
      pieces_.push_back({{&strand, index, index}, leaves, &cells_[cell]});
    }
    ++pieces_.back().span.stop;
  }

  void take_the_rest() {
    std::vector<std::tuple<Strand*, std::int32_t, Cell>> homes;
    for (const Cell cell : run_.held) {
      if (is_missing(cell)) homes.emplace_back(cells_[cell].home, cells_[cell].index, cell);
    }
    std::sort(homes.begin(), homes.end());
    for (const auto& [home, index, cell] : homes) take(cell, *home, index);
  }

  /// Tokens that leave together could be in any order, but the last ones are those that stay exact.
  void sort_pieces() {
    const bool placed = std::all_of(pieces_.begin(), pieces_.end(), [](const Piece& piece) {
      return piece.first->token.position >= 0;
    });
    const auto key = [&](const Piece& piece) {
      return std::tuple(piece.leaves, placed ? piece.first->token.position : 0, piece.first->stamp);
    };
    std::sort(pieces_.begin(), pieces_.end(),
              [&](const Piece& a, const Piece& b) { return key(a) < key(b); });
  }

  const Run& run_;
  const CellTable& cells_;
  Cell first_ = 0;
  std::vector<std::int32_t>
      leaves_;  // By cell from `first_`; 0 for one that is not seen, or is found.
  Strand* main_ = nullptr;
  std::vector<Piece> pieces_;
};

/// The run's first token is the strand's entry `start`.
Step step_in(Strand& strand, std::int32_t start, Run run) {
  strand.in_use = true;
  strand.spare = false;
  for (detail::Sight& sight : run.sights) sight = {sight.oldest + start, sight.newest + start};
  return {&strand, std::move(run.queries), std::move(run.sights), std::move(run.rows),
          strand.size()};
}

/// The strand that was used last is the one to keep, and to save from.
void move_homes(const Span& span, CellTable& cells) {
  if (span.strand->homed == span.strand->size()) return;
  for (std::int32_t index = span.start; index < span.stop; ++index) {
    const Cell cell = span.strand->entries[index].cell;
    if (cells[cell].home != span.strand) cells.set_home(cell, span.strand, index);
  }
}

}  // namespace

Step plan_append(Run run, int stream, Strands& strands, CellTable& cells) {
  if (run.held.empty()) return step_in(strands.start(stream), 0, std::move(run));
  Locator locator(run, cells);
  const std::vector<Span> spans = locator.spans();
  Strand& main = locator.main();
  Span span = spans.front();
  const bool in_place = spans.size() == 1 && !main.in_use;
  if (in_place) {
    strands.cut(main, span.stop);
  } else {
    Strand& made = strands.splice(stream, spans);
    span = {&made, 0, made.size()};
  }
  move_homes(span, cells);
  if (!in_place && !main.in_use) strands.set_aside(main, 0);
  return step_in(*span.strand, span.start, std::move(run));
}

std::optional<Step> plan_reading(Run run, bool may_splice, Strands& strands,
                                 const CellTable& cells) {
  if (run.held.empty()) return Step{nullptr, std::move(run.queries), {}, {}};
  Locator locator(run, cells);
  const std::vector<Span> spans = locator.spans();
  if (spans.size() == 1) return step_in(locator.main(), spans.front().start, std::move(run));
  if (!may_splice) return std::nullopt;
  return step_in(strands.splice(locator.main().stream, spans), 0, std::move(run));
}

}  // namespace tightkv::llama
