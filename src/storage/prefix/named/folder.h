#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "storage/prefix/named/entry.h"
#include "system/files.h"
#include "tightkv/prefix_store.h"

namespace tightkv::detail {

/// Where a search for a step's names has ended.
struct Match {
  EntryKind kind = EntryKind::kSealed;
  std::shared_ptr<const NamedEntry> entry{};  // The one that shares most names, if any does.
  std::size_t tokens = 0;                     // That it shares.
  std::vector<Digest> keys{};                 // Of the entries on the way, and last its own.
};

/// Named entries in a prefix store's directory. Any thread may call it. What fails counts as a
/// miss, and each kind of trouble is told once.
///
/// A step is filed under its first name. If an entry is there whose tokens part from it, it is
/// filed under the first name that differs, and so on. So a search finds the last shared token.
class NamedFolder {
 public:
  using Warn = std::function<void(std::string_view)>;

  NamedFolder(system::Path path, Warn warn);

  /// With none, it is a share of the disk's free space.
  void set_bound(std::optional<std::size_t> bytes) { bound_ = bytes.value_or(0); }

  Match search(EntryKind kind, std::span<const Name> names);

  /// Unless an entry has all its names already. A record always replaces the one before it. The
  /// result has the entry's keys, and is empty if it could not be written.
  struct Filed {
    std::vector<Digest> keys;
    bool lasting = true;
  };
  /// `before_dropping` is called if other entries have to make room.
  Filed file(NewEntry entry, const std::function<void()>& before_dropping);

  /// The first becomes the most recently used.
  void touch(std::span<const Digest> keys);
  void erase(const Digest& key);
  void erase_damaged(const Digest& key, const std::exception& error);

 private:
  enum Trouble : std::uint8_t { kUnusable, kDeleted, kDamaged, kTooSmall };

  template <class Work>
  bool attempt(const Work& work);
  void tell(Trouble trouble, std::string_view text);
  std::shared_ptr<const NamedEntry> read(EntryKind kind, const Digest& key);
  bool write(const Digest& key, Bytes bytes, const std::function<void()>& before_dropping);

  const system::Path path_;
  const Warn warn_;
  const std::shared_ptr<PrefixBackend> backend_;
  std::atomic<std::size_t> bound_{0};
  std::atomic<unsigned> told_{0};
};

}  // namespace tightkv::detail
