// Names for a batch's tokens. A name is a hash of the token's inputs, of how far it sees, and of
// the name before it. A token gets one only if it sees nothing but an unbroken end of its own past,
// so tokens with the same name have the same keys and values, and an edited text has no names.
#pragma once

#include <span>
#include <vector>

#include "cells/cell_names.h"
#include "cells/mask.h"

namespace tightkv::llama {

/// One cache, as a batch meets it.
struct CacheInBatch {
  const CellNames* names;
  std::span<const std::int64_t> cells;  // That the batch writes, by row.
  std::vector<Mask> masks;
};

/// The rows of a batch that go on from one recurrent state.
struct StateInBatch {
  std::vector<int> rows;
  std::optional<NamedCell> before;  // None for a state that starts from zeros.
};

/// The tokens of a batch that go on with one text.
struct Line {
  std::vector<int> rows;
  std::int64_t depth = 0;   // How many tokens come before them.
  bool sees_ahead = false;  // As the tokens of an image do.
  int state = -1;           // Its index among the batch's recurrent states, if there are any.

  /// The names of the last tokens before the rows, and then theirs. The first has a name before it.
  Name before{};
  std::vector<Name> names;
  /// By cache, the cells that the first row sees of earlier tokens, in order, and then the rows'.
  std::vector<std::vector<Cell>> cells;

  [[nodiscard]] std::int64_t end() const { return depth + std::ssize(rows); }
  /// The depth of the first of `names`. Every cache has the tokens from there on.
  [[nodiscard]] std::int64_t reach() const { return end() - std::ssize(names); }

  /// These take depths from `reach()` on.
  [[nodiscard]] const Name& name_before(std::int64_t at) const {
    return at == reach() ? before : names[at - 1 - reach()];
  }
  [[nodiscard]] std::span<const Name> names_of(std::int64_t start, std::int64_t stop) const {
    return std::span(names).subspan(start - reach(), stop - start);
  }
  [[nodiscard]] std::span<const Cell> cells_of(std::size_t cache, std::int64_t start,
                                               std::int64_t stop) const {
    return std::span(cells[cache]).last(end() - start).first(stop - start);
  }
  [[nodiscard]] NamedCell named(std::int64_t at) const {
    return {name_before(at + 1), name_before(at), static_cast<std::int32_t>(at)};
  }
};

/// The lines that can be named, with the names of at most `reach` earlier tokens. `inputs` has a
/// digest for each row, of all that the graph is given for it and does to it. Throws Unservable.
std::vector<Line> find_lines(std::span<const CacheInBatch> caches,
                             std::span<const StateInBatch> states,
                             std::span<const detail::Digest> inputs, std::int64_t reach);

}  // namespace tightkv::llama
