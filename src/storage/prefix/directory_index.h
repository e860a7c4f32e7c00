// What a survey of a store's directory would find, kept up to date so that no call needs one.
//
// A database in the store has each entry's size, last use and pins, and the time that the directory
// had when all that was last right. Any other writer, or a crash, leaves a different time, and the
// next trim makes the index anew. So it may be deleted at any moment.
#pragma once

#include <optional>

#include "storage/prefix/database.h"
#include "storage/prefix/directory_files.h"

namespace tightkv::detail {

/// One change to a store, during which no other process makes any. Its notes count only if it ends
/// with `save`. A stale index takes none.
class DirectoryIndex {
 public:
  explicit DirectoryIndex(const system::Path& directory);

  /// Of an entry that is made or replaced, or 0 if it is removed.
  void note_size(std::string_view key, std::size_t bytes);
  void note_use(std::string_view key, system::FileTime time);
  void note_pins(const PrefixBackend::Keys& before, const PrefixBackend::Keys& now);

  /// Removes the least recently used entries down to `max_bytes`, and returns the bytes left.
  std::size_t trim(std::size_t max_bytes);

  void save();

 private:
  template <class Work>
  void if_current(const Work& work);
  Database& begin();
  std::size_t trim_by_index(Database& database, std::size_t max_bytes);
  void rebuild(const Survey& survey);

  system::Path directory_;
  system::Path folder_;
  system::DirectoryLock lock_;
  std::optional<Database> database_;  // None while it is stale.
  std::int64_t directory_time_ = 0;   // As the database has it.
};

}  // namespace tightkv::detail
