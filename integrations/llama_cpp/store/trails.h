#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "cells/lines.h"
#include "storage/prefix/named/store.h"

namespace tightkv::llama {

/// Tokens are stored in steps, which end where the pages of a fresh sequence do. These give the
/// bounds of the step that has the token at a depth.
std::int64_t start_of_step(std::int64_t depth);
std::int64_t end_of_step(std::int64_t depth);

/// What a context remembers of one text from batch to batch. The numbers are depths.
struct Trail {
  std::vector<Name> latest;  // Those that a later batch may go on from.
  std::int64_t stored = 0;   // The store has the whole steps before this.
  std::int64_t kept = 0;     // Its tail has the tokens before this.
  std::int64_t read = 0;     // A count: the prompt's tokens that have been computed.
  bool checked = false;      // It is in the midst of a hit that has passed its check.
  std::shared_ptr<detail::Tail> tail = std::make_shared<detail::Tail>();
};

/// What a context remembers for its store.
class Trails {
 public:
  /// The one that a line goes on with, or a new one.
  std::shared_ptr<Trail> of(const Line& line);
  static void note_end(Trail& trail, const Line& line);

  /// Tokens from the store that no line has told of yet.
  std::int64_t untold = 0;

  /// By identity. A check that fails starts a new generation, whose names are all different.
  std::map<detail::Digest, std::uint64_t> generations;

 private:
  std::list<std::shared_ptr<Trail>> trails_;  // The latest first.
};

}  // namespace tightkv::llama
