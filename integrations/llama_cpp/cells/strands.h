#pragma once

#include <cstdint>
#include <list>
#include <span>

#include "cells/cell_table.h"

namespace tightkv::llama {

/// The entries [start, stop) of a strand.
struct Span {
  Strand* strand;
  std::int32_t start;
  std::int32_t stop;
};

/// Every strand of a cache. No call encodes a sealed token again, and one that throws loses none.
///
/// llama.cpp never says that a token was removed or a sequence copied. A token that a query no
/// longer sees may mean either, so it is kept in a spare strand for as long as it is live.
class Strands {
 public:
  Strands(const Cache& cache, CellTable& cells) : cache_(cache), cells_(cells) {}
  ~Strands();
  Strands(const Strands&) = delete;
  Strands& operator=(const Strands&) = delete;

  [[nodiscard]] auto begin() { return list_.begin(); }
  [[nodiscard]] auto end() { return list_.end(); }
  [[nodiscard]] auto begin() const { return list_.begin(); }
  [[nodiscard]] auto end() const { return list_.end(); }

  /// One for a new text.
  Strand& start(int stream);

  /// One with the spans' tokens, in order. It becomes the home of those that were at home there.
  Strand& splice(int stream, std::span<const Span> spans);

  /// Takes over strands that were made elsewhere.
  void add(std::list<Strand>& made) noexcept { list_.splice(list_.end(), made); }

  /// Leaves a strand its first `size` entries.
  void cut(Strand& strand, std::int32_t size);

  /// Moves the tokens that are at home in a strand, from the entry `start` on, to a spare one.
  void set_aside(Strand& strand, std::int32_t start);

  /// Gives an empty stream the tokens of another.
  void copy_stream(int from, int to);

  /// Frees the strands that are home to nothing, and packs those just spliced. None in use is
  /// freed.
  void settle() noexcept;

  /// Also frees the dead tokens of any strand that has `all` or many of them. None may be in use.
  void tidy(bool all) noexcept;

 private:
  void free_unhomed() noexcept;
  void drop_dead(Strand& strand, bool all);
  void merge_short_spares();

  const Cache& cache_;
  CellTable& cells_;
  std::list<Strand> list_;
  std::int64_t forgotten_at_last_look_ = 0;
};

}  // namespace tightkv::llama
