// Four sequences that do, at random, all that llama-server's slots do to their cells.
#pragma once

#include <set>

#include "llama_cpp/dense_host.h"

namespace tightkv::test {

class RandomSlots {
 public:
  using Cell = llama::Cell;

  static constexpr int kSlots = 4;
  static constexpr Cell kLongest = 150;

  RandomSlots(unsigned seed, bool unified, Format format)
      : host(seed, unified ? 1 : kSlots, (unified ? kSlots : 1) * (kLongest + 10), format),
        unified_(unified) {}

  /// Returns the worst relative error of any result.
  double step() {
    const int slot = below(kSlots);
    switch (below(16)) {
      case 0:
        return cut(slot, 0, std::ssize(slots_[slot]));
      case 1:
      case 2:
        return cut(slot, below(slots_[slot].size() + 1), std::ssize(slots_[slot]));
      case 3:
        return shift(slot);
      case 4:
        return copy(slot, below(kSlots));
      case 5:
        return save(slot);
      case 6:
        return restore(slot);
      case 7:
        return below(3) == 0 ? join(slot, below(kSlots)) : forget_past_the_last();
      case 8:
        return below(4) == 0 ? expose() : decode(below(DenseHost::kLayers));
      case 9:
        return below(2) == 0 ? write_only(slot) : read_only();
      default:
        return decode(DenseHost::kLayers);
    }
  }

  /// Reads some more tokens in some slots. A batch that stops early is taken back.
  double decode(int layers) {
    auto grown = slots_;
    std::vector<std::vector<CellQuery>> by_slot;
    for (int slot = 0; slot < kSlots; ++slot) {
      if (below(2) == 0) continue;
      const int count =
          std::min<int>(below(3) == 0 ? 1 + below(70) : 1, kLongest - std::ssize(grown[slot]));
      std::vector<CellQuery>& queries = by_slot.emplace_back();
      for (const Cell cell : free_cells(grown, slot, count)) {
        grown[slot].push_back(cell);
        queries.push_back({cell, grown[slot]});
      }
      if (below(6) == 0) {
        for (CellQuery& query : queries) query.seen = grown[slot];  // An image.
      } else if (below(5) == 0) {
        const int window = 1 + below(80);
        for (CellQuery& query : queries)
          query.seen.erase(
              query.seen.begin(),
              query.seen.end() - std::min<std::ptrdiff_t>(window, std::ssize(query.seen)));
      }
    }
    const std::vector<CellQuery> queries = merge(by_slot);
    if (queries.empty()) return 0;
    double worst = host.batch(queries, layers);
    if (layers != DenseHost::kLayers) return worst;
    slots_ = grown;
    if (below(4) == 0) worst = std::max(worst, host.attend(0, 0, queries));
    return below(4) == 0 ? std::max(worst, attend_with_some(queries)) : worst;
  }

  DenseHost host;

 private:
  using Slots = std::array<std::vector<Cell>, kSlots>;

  int below(std::size_t limit) { return static_cast<int>(host.random() % limit); }

  std::vector<Cell> free_cells(const Slots& slots, int slot, int count) {
    std::set<Cell> used;
    for (const auto& cells : slots) used.insert(cells.begin(), cells.end());
    const Cell size = host.cache.cells().cells_per_stream();
    const Cell head = below(3) == 0 ? below(size) : 0;
    std::vector<Cell> found;
    for (Cell i = 0; std::ssize(found) < count; ++i) {
      const Cell cell = (unified_ ? 0 : slot * size) + (head + i) % size;
      if (!used.contains(cell)) found.push_back(cell);
    }
    return found;
  }

  /// In a unified cache, the slots' tokens may come in any order.
  std::vector<CellQuery> merge(std::vector<std::vector<CellQuery>> by_slot) {
    const bool mixed = unified_ && below(2) == 0;
    std::vector<CellQuery> all;
    while (!by_slot.empty()) {
      const auto next = by_slot.begin() + (mixed ? below(by_slot.size()) : 0);
      if (next->empty()) {
        by_slot.erase(next);
        continue;
      }
      all.push_back(next->front());
      next->erase(next->begin());
    }
    return all;
  }

  double attend_with_some(std::vector<CellQuery> queries) {
    queries.erase(std::remove_if(queries.begin(), queries.end() - 1,
                                 [&](const CellQuery&) { return below(8) != 0; }),
                  queries.end() - 1);
    return host.attend(1, host.pages().batch()->add_mask(host.masks_of(queries)), queries);
  }

  double write_only(int slot) {
    const std::vector<Cell> cells =
        free_cells(slots_, slot, std::min<int>(1 + below(20), kLongest - std::ssize(slots_[slot])));
    host.write(cells);
    slots_[slot].insert(slots_[slot].end(), cells.begin(), cells.end());
    return 0;
  }

  double read_only() {
    std::vector<CellQuery> queries;
    for (const std::vector<Cell>& cells : slots_) {
      if (!cells.empty()) queries.insert(queries.end(), 1 + below(3), {-1, cells});
    }
    return queries.empty() ? 0 : host.batch(queries);
  }

  double cut(int slot, std::ptrdiff_t start, std::ptrdiff_t stop) {
    slots_[slot].erase(slots_[slot].begin() + start, slots_[slot].begin() + stop);
    return 0;
  }

  double shift(int slot) {
    const std::vector<Cell>& cells = slots_[slot];
    const int stop = below(cells.size() + 1);
    const int start = below(stop + 1);
    std::vector<std::int32_t> positions(host.cache.cells().size());
    for (std::size_t i = stop; i < cells.size(); ++i) positions[cells[i]] = start - stop;
    host.shift(positions);
    return cut(slot, start, stop);
  }

  double copy(int from, int to) {
    if (from == to) return 0;
    slots_[to] = slots_[from];
    if (unified_) return 0;
    host.copy_stream(from, to);
    for (Cell& cell : slots_[to]) cell += (to - from) * host.cache.cells().cells_per_stream();
    return 0;
  }

  /// One sequence comes to see cells of two strands.
  double join(int from, int to) {
    for (const Cell cell : slots_[unified_ ? from : to]) {
      std::vector<Cell>& cells = slots_[to];
      if (std::ssize(cells) < kLongest && std::count(cells.begin(), cells.end(), cell) == 0)
        cells.push_back(cell);
    }
    return 0;
  }

  double save(int slot) {
    std::vector<Cell> cells = slots_[slot];
    if (cells.empty()) return 0;
    std::sort(cells.begin(), cells.end());
    states_.push_back(host.save(cells));
    return host.error_of(states_.back(), cells);
  }

  double restore(int slot) {
    if (states_.empty()) return 0;
    const auto& state =
        states_[states_.size() - 1 - below(std::min<std::size_t>(4, states_.size()))];
    slots_[slot].clear();
    if (below(8) == 0) host.cache.expose();  // As before the first graph.
    const auto count = static_cast<int>(state.front().size() / DenseHost::width({}));
    const std::vector<Cell> cells = free_cells(slots_, slot, count);
    host.restore(state, cells);
    slots_[slot] = cells;
    return 0;
  }

  double forget_past_the_last() {
    Cell end = 0;
    for (const auto& cells : slots_) {
      for (const Cell cell : cells) end = std::max(end, cell + 1);
    }
    host.pages().forget(end, host.cache.cells().size());
    return 0;
  }

  double expose() {
    host.cache.expose();
    return 0;
  }

  bool unified_;
  Slots slots_;
  std::vector<std::vector<DenseHost::Halves>> states_;
};

}  // namespace tightkv::test
