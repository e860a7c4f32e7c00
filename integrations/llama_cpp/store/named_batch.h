#pragma once

#include <span>
#include <vector>

#include "store/contents.h"
#include "store/identity.h"

namespace tightkv::llama {

/// A line of the batch, and what its store has of it. The numbers are depths.
struct Text {
  Line line;
  std::shared_ptr<Trail> trail{};
  std::int64_t first_output = 0;  // Or the line's end.
  bool all_outputs = false;       // As when it is generating.

  std::vector<FoundStep> steps{};
  std::int64_t found = 0;  // The store has the line's tokens before this.
  detail::Match state{};
};

/// A storable batch, whose tokens have names. Their cells have none until `commit`, so if the graph
/// fails, nothing is left with a wrong one.
class NamedBatch {
 public:
  /// The caches have settled what they serve. Throws Unservable.
  NamedBatch(const ggml::Host& host, const Anatomy& graph, const Identity& identity);
  ~NamedBatch();
  NamedBatch(const NamedBatch&) = delete;
  NamedBatch& operator=(const NamedBatch&) = delete;

  /// The store has tokens with these names that are not these tokens. So this and every later
  /// process names them otherwise, and what is stored under the old names is never used again. The
  /// texts lose theirs.
  void disown();

  /// The graph has been computed, or its effects have come from the store.
  void commit();

  /// The names of what only exists at the end of a text, and where that stands among its entries.
  [[nodiscard]] static Name name_of_state(const Line& line);
  [[nodiscard]] std::optional<Name> name_of_outputs() const;
  [[nodiscard]] detail::Place place_of_ending(const Line& line) const;

  /// Whether states are moved that the batch does not go on from.
  [[nodiscard]] bool moves_states() const { return moves_states_; }

  const ggml::Host& host;
  const Anatomy& graph;
  const Identity& identity;
  detail::NamedStore& store;
  Trails& trails;
  const detail::Digest layout;
  std::vector<Text> texts;

 private:
  [[nodiscard]] Name name_of_generation() const;
  std::uint64_t& generation();
  std::vector<StateInBatch> read_states();
  [[nodiscard]] bool is_named_alike(const Line& line) const;
  void add_text(Line line, std::span<const std::uint8_t> picked);
  void forget_written();
  void rest() noexcept;

  std::int64_t recent_ = 0;
  std::vector<NamedCell> states_;  // Of the cells from the recurrence's first on, afterwards.
  bool moves_states_ = false;
  bool committed_ = false;
};

}  // namespace tightkv::llama
