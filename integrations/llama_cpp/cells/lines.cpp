#include "cells/lines.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "storage/sha256.h"

namespace tightkv::llama {
namespace {

using detail::Digest;
using detail::digest_of;

/// The cells that a run holds, oldest first. Nothing unless each is the parent of the next, and
/// they leave its sight in that order.
std::optional<std::vector<Cell>> unbroken_past(const Run& run, const CellNames& names) {
  std::int32_t oldest = std::numeric_limits<std::int32_t>::max();
  for (const Cell cell : run.held) oldest = std::min(oldest, names[cell].depth);
  std::vector<Cell> past(run.held.size(), -1);
  for (const Cell cell : run.held) {
    const auto index = static_cast<std::size_t>(names[cell].depth - oldest);
    if (!names[cell].named() || index >= past.size() || past[index] >= 0) return std::nullopt;
    past[index] = cell;
  }
  for (std::size_t i = 1; i < past.size(); ++i) {
    if (names[past[i]].parent != names[past[i - 1]].name) return std::nullopt;
  }
  for (const auto& [cell, query] : run.leaving) {
    if (names[cell].depth - oldest >= run.sights[query].oldest) return std::nullopt;
  }
  return past;
}

/// A hash that a user cannot steer to the name of another's text.
Name name_after(const Name& parent, const Digest& token) {
  const std::array both{parent, token};
  return std::bit_cast<std::array<Name, 2>>(detail::sha256(std::as_bytes(std::span(both)))).front();
}

class LineFinder {
 public:
  LineFinder(std::span<const CacheInBatch> caches, std::span<const StateInBatch> states,
             std::span<const Digest> inputs, std::int64_t reach)
      : caches_(caches), states_(states), inputs_(inputs), reach_(reach) {
    for (const CacheInBatch& cache : caches) {
      runs_.push_back(find_runs(cache.masks, cache.cells));
      biases_.push_back(biases_of(cache.masks));
    }
  }

  [[nodiscard]] std::vector<Line> lines() const {
    std::vector<Line> found;
    const auto add = [&](const std::vector<int>& rows) {
      if (std::optional<Line> line = line_of(rows)) found.push_back(std::move(*line));
    };
    if (caches_.empty()) {
      for (const StateInBatch& state : states_) add(state.rows);
    } else {
      for (const Run& run : runs_.front()) add(run.queries);
    }
    return found;
  }

 private:
  [[nodiscard]] std::optional<Line> line_of(const std::vector<int>& rows) const {
    Line line;
    line.rows = rows;
    std::vector<Digest> tokens;
    tokens.reserve(rows.size());
    for (const int row : rows) tokens.push_back(inputs_[row]);
    std::optional<NamedCell> parent;
    for (std::size_t cache = 0; cache < caches_.size(); ++cache) {
      const auto run = std::find_if(runs_[cache].begin(), runs_[cache].end(), [&](const Run& each) {
        return each.queries == rows && each.rows == rows;
      });
      if (run == runs_[cache].end()) return std::nullopt;
      const CellNames& names = *caches_[cache].names;
      std::optional<std::vector<Cell>> past = unbroken_past(*run, names);
      if (!past || !add_sights(*run, biases_[cache], tokens, line)) return std::nullopt;
      if (!past->empty()) {
        if (parent && parent->name != names[past->back()].name) return std::nullopt;
        parent = names[past->back()];
      }
      line.cells.push_back(std::move(*past));
    }
    if (!states_.empty() && !join_state(line, parent)) return std::nullopt;
    give_names(line, parent.value_or(NamedCell{.depth = -1}), tokens);
    return line;
  }

  static bool add_sights(const Run& run, std::span<const double> biases,
                         std::vector<Digest>& tokens, Line& line) {
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      const auto own = static_cast<std::int64_t>(run.held.size() + i);
      const auto [oldest, newest] = run.sights[i];
      if (oldest > own || newest < own) return false;
      line.sees_ahead = line.sees_ahead || newest > own;
      tokens[i] = digest_of(tokens[i], own - oldest, newest - own,
                            std::bit_cast<std::uint64_t>(biases[run.queries[i]]));
    }
    return true;
  }

  bool join_state(Line& line, std::optional<NamedCell>& parent) const {
    const auto state = std::find_if(states_.begin(), states_.end(), [&](const StateInBatch& each) {
      return each.rows == line.rows;
    });
    if (state == states_.end() || (state->before && !state->before->named())) return false;
    line.state = static_cast<int>(state - states_.begin());
    if (caches_.empty()) parent = state->before;
    return parent.value_or(NamedCell{}).name == state->before.value_or(NamedCell{}).name;
  }

  void give_names(Line& line, const NamedCell& parent, std::span<const Digest> tokens) const {
    line.depth = parent.depth + 1;
    line.before = parent.name;
    std::size_t earlier = caches_.empty() ? 0 : reach_;
    for (const std::vector<Cell>& past : line.cells) earlier = std::min(earlier, past.size());
    for (std::size_t back = earlier; back > 0; --back) {
      const NamedCell& named =
          (*caches_.front().names)[*(line.cells.front().end() - static_cast<std::ptrdiff_t>(back))];
      if (back == earlier) line.before = named.parent;
      line.names.push_back(named.name);
    }
    const Digest ahead = line.sees_ahead ? digest(std::as_bytes(tokens)) : Digest{};
    Name name = parent.name;
    for (const Digest& token : tokens)
      line.names.push_back(name = name_after(name, digest_of(token, ahead)));
    for (std::size_t cache = 0; cache < caches_.size(); ++cache) {
      for (const int row : line.rows)
        line.cells[cache].push_back(static_cast<Cell>(caches_[cache].cells[row]));
    }
  }

  std::span<const CacheInBatch> caches_;
  std::span<const StateInBatch> states_;
  std::span<const Digest> inputs_;
  std::int64_t reach_;
  std::vector<std::vector<Run>> runs_;       // By cache.
  std::vector<std::vector<double>> biases_;  // By cache and row.
};

}  // namespace

std::vector<Line> find_lines(std::span<const CacheInBatch> caches,
                             std::span<const StateInBatch> states, std::span<const Digest> inputs,
                             std::int64_t reach) {
  return LineFinder(caches, states, inputs, reach).lines();
}

}  // namespace tightkv::llama
