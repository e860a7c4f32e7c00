// A saved state has no room for its tokens' names. So they go in the store, under a digest of its
// keys, and come back when the same bytes are restored, in whichever process and whichever cells.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "cells/cell_names.h"
#include "storage/prefix/named/store.h"

namespace tightkv::llama {

/// Follows llama.cpp as it saves and restores one buffer. It takes each tensor in turn, from the
/// first, and in each the same ranges of cells.
class SavedNames {
 public:
  struct Rows {
    const void* tensor;
    bool in_first_tensor;
    bool hashed;  // Values are not, as they may lie by channel. Their keys speak for them.
    Cell first;
    Cell stop;
    std::span<const std::byte> bytes;  // Empty unless they are whole rows.
  };

  /// How many of the buffer's tensors are hashed. No token has a name before this is known.
  void expect_tensors(std::size_t count) { tensors_ = count; }

  void note_read(const Rows& rows, CellNames& names, detail::NamedStore& store) noexcept;
  void note_write(const Rows& rows, CellNames& names, detail::NamedStore& store) noexcept;

  /// Names the cells of the last restore. It must come before the names are used.
  void settle(CellNames& names, detail::NamedStore& store) noexcept;
  void abandon() noexcept;

 private:
  enum class Transfer : std::uint8_t { kNone, kSave, kRestore };

  struct Hashed {
    std::size_t rows = 0;
    detail::Digest digest{};
  };

  bool add(Transfer transfer, const Rows& rows, CellNames& names, detail::NamedStore& store);
  /// Nothing unless every tensor has had a row for each cell.
  [[nodiscard]] std::optional<Name> name_of_state() const;

  std::size_t tensors_ = 0;
  Transfer transfer_ = Transfer::kNone;
  bool in_first_tensor_ = false;
  std::vector<Cell> cells_;
  std::map<const void*, std::size_t> order_;
  std::vector<Hashed> hashed_;  // In that order.
};

}  // namespace tightkv::llama
