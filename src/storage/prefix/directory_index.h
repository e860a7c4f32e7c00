// What a survey of a store's directory would find, kept up to date so that no call needs one.
//
// A folder in the store has a journal of uses, oldest first, and for each pinned key a file whose
// size counts its pins. The journal's header has the total bytes, and the time that the directory
// had when the index was last right. Any other writer, or a crash, leaves a different time, and the
// next trim makes the index anew. So the folder may be deleted at any moment.
#pragma once

#include <cstdint>
#include <fstream>

#include "storage/prefix/directory_files.h"

namespace tightkv::detail {

/// One change to a store, during which no other process makes any. Unless it ends with `save`, the
/// index counts as stale. A stale index takes no notes.
class DirectoryIndex {
 public:
  explicit DirectoryIndex(const system::Path& directory);

  /// Call before an entry's file is made or replaced.
  void note_size(const std::string& key, std::size_t bytes);
  void note_use(std::string_view key, system::FileTime time);
  void note_pins(const PrefixBackend::Keys& before, const PrefixBackend::Keys& now);

  /// Removes the least recently used entries down to `max_bytes`, and returns the bytes left.
  std::size_t trim(std::size_t max_bytes);

  void save();

 private:
  using Ticks = std::int64_t;  // Nanoseconds of the file clock.

  struct Header {
    std::uint64_t magic;
    Ticks directory_time;
    std::uint64_t bytes;
    std::uint64_t pinned_bytes;  // At the last survey.
    std::uint64_t head;          // The records from here to the tail may still name a last use.
    std::uint64_t tail;
    std::uint64_t most_records;  // A survey then drops those that do not.
  };

  struct Record {
    char key[kKeyLength];
    Ticks time;
  };

  static Record record_of(std::string_view key, system::FileTime time);

  bool open_journal();
  bool write_header(const Header& header);
  [[nodiscard]] std::size_t pins_of(std::string_view key) const;
  void set_pins(std::string_view key, std::size_t count) const;
  void trim_by_journal(std::size_t max_bytes);
  void rebuild(const Survey& survey);

  system::Path directory_;
  system::Path folder_;
  system::DirectoryLock lock_;
  std::fstream journal_;
  Header header_{};
  std::vector<Record> new_records_;
  bool current_ = false;
};

}  // namespace tightkv::detail
