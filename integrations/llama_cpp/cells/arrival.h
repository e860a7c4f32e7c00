#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <span>
#include <vector>

#include "cells/labels.h"
#include "cells/strands.h"
#include "rows/import.h"

namespace tightkv::llama {

/// How many tokens have come from saved states.
struct Restored {
  std::int64_t tokens = 0;
  std::int64_t unlabelled = 0;
};

/// Tokens of one stream that come as float16 rows, on their way into strands. Those with labels get
/// their order and their pages back. Any others are rounded no further than their origin allows.
class Arrival {
 public:
  /// The row of a part that the token number so-and-so has.
  using RowOf = std::function<const std::uint16_t*(Part, std::size_t)>;

  /// `cells` has one for each token, the oldest first if that is known. It reads the labels' parts.
  Arrival(const Cache& cache, const Labels& labels, const CellTable& table,
          std::span<const Cell> cells, Origin origin, const RowOf& row_of);

  /// Each part comes once, a layer's keys before its values.
  void add(Part part, const RowOf& row_of);

  /// Follows the last part. It is the last call that can fail, and nothing has changed until then.
  void finish();

  void commit(CellTable& table, Strands& strands, Restored& restored) noexcept;

 private:
  struct Member {
    std::int32_t strand;  // -1 if it has no label.
    std::int32_t index;
    std::size_t number;
    Cell cell;
    Token token;
  };

  /// The members that make one strand.
  struct Group {
    std::span<const Member> members;
    detail::RowImporter importer;
  };

  int stream_;
  std::vector<Member> members_;
  std::vector<Group> groups_;
  std::list<Strand> made_;
  Restored restored_;
};

}  // namespace tightkv::llama
