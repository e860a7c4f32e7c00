#include "storage/prefix/named/folder.h"

#include <algorithm>
#include <limits>

#include "storage/prefix/directory.h"
#include "storage/reject.h"

namespace tightkv::detail {
namespace {

constexpr std::chrono::seconds kFolderTimeout(20);
constexpr std::size_t kNoBound = std::numeric_limits<std::size_t>::max();

// By default, a store takes a quarter of what would be free without it, up to this.
constexpr std::size_t kLargestDefaultBound = 50'000'000'000;
constexpr std::size_t kShareOfFreeSpace = 4;

/// A full store drops a 32nd of its bound more than it must, so that it need not do so often.
constexpr std::size_t kShareDropped = 32;

}  // namespace

NamedFolder::NamedFolder(system::Path path, Warn warn)
    : path_(std::move(path)),
      warn_(std::move(warn)),
      backend_(directory_backend(path_, kNoBound, kFolderTimeout)) {
  attempt([&] { system::make_directories(path_); });
}

void NamedFolder::tell(Trouble trouble, std::string_view text) {
  const unsigned bit = 1U << trouble;
  if ((told_.fetch_or(bit) & bit) == 0) warn_(message("the store ", path_, " ", text));
}

template <class Work>
bool NamedFolder::attempt(const Work& work) {
  try {
    // Another user may have made it anew.
    if (system::others_can_write(path_)) throw std::runtime_error("other users can write to it");
    work();
    return true;
  } catch (const std::filesystem::filesystem_error& error) {
    if (error.code() == std::errc::no_such_file_or_directory) {
      tell(kDeleted, "has been deleted, and starts anew");
    } else {
      tell(kUnusable,
           message("cannot be used, so prompts may be read again: ", error.code().message(),
                   "; make room, or choose a folder that you can write to"));
    }
  } catch (const std::runtime_error& error) {
    tell(kUnusable, message("cannot be used, so prompts may be read again: ", error.what()));
  }
  return false;
}

std::shared_ptr<const NamedEntry> NamedFolder::read(EntryKind kind, const Digest& key) {
  std::optional<Bytes> bytes;
  attempt([&] { bytes = std::move(backend_->read({to_hex(key)}).front()); });
  try {
    if (bytes) return std::make_shared<const NamedEntry>(std::move(*bytes), kind);
  } catch (const SnapshotError& error) {
    // A later release files what this one cannot read under other keys.
    erase_damaged(key, error);
  }
  return nullptr;
}

Match NamedFolder::search(EntryKind kind, std::span<const Name> names) {
  Match match{kind};
  while (match.tokens < names.size()) {
    const Digest key = key_of(kind, names[match.tokens]);
    std::shared_ptr<const NamedEntry> entry = read(kind, key);
    if (!entry) break;
    const std::size_t tokens = shared_names(entry->names, names);
    if (tokens <= match.tokens) {
      erase_damaged(key, SnapshotError("it holds other tokens than its key says"));
      break;
    }
    match.entry = std::move(entry);
    match.tokens = tokens;
    match.keys.push_back(key);
  }
  return match;
}

NamedFolder::Filed NamedFolder::file(NewEntry entry, const std::function<void()>& before_dropping) {
  Match match = entry.kind == EntryKind::kRecord ? Match{} : search(entry.kind, entry.names);
  const bool replaces = match.entry && match.tokens == match.entry->names.size();
  if (match.tokens == entry.names.size() && (!replaces || match.entry->lasting || !entry.lasting))
    return {std::move(match.keys), !replaces || match.entry->lasting};
  if (replaces) {
    entry.lasting = entry.lasting || match.entry->lasting;
  } else {
    match.keys.push_back(key_of(entry.kind, entry.names[match.tokens]));
  }
  if (!write(match.keys.back(), entry.serialized(), before_dropping)) return {};
  return {std::move(match.keys), entry.lasting};
}

/// Room is made first, so that the bound holds even if the process is killed.
bool NamedFolder::write(const Digest& key, Bytes bytes,
                        const std::function<void()>& before_dropping) {
  bool fits = true;
  return attempt([&] {
           if (!system::is_present(path_)) {
             system::make_directories(path_);
             tell(kDeleted, "has been deleted, and starts anew");
           }
           const std::size_t held = backend_->trim(kNoBound);
           std::size_t bound = bound_;
           if (bound == 0) {
             bound = std::min<std::size_t>(kLargestDefaultBound,
                                           (system::free_space(path_) + held) / kShareOfFreeSpace);
           }
           fits = bytes.size() < bound - bound / kShareDropped;
           if (!fits) {
             return tell(kTooSmall,
                         message("may take ", bound, " bytes, and cannot keep an entry of ",
                                 bytes.size(), "; make room, or raise --store-size"));
           }
           if (held + bytes.size() > bound) {
             before_dropping();
             backend_->trim(bound - bound / kShareDropped - bytes.size());
           }
           std::vector<Bytes> values;
           values.push_back(std::move(bytes));
           backend_->write({to_hex(key)}, std::move(values));
           backend_->trim(bound);  // Other processes may have written meanwhile.
         }) &&
         fits;
}

void NamedFolder::touch(std::span<const Digest> keys) {
  PrefixBackend::Keys texts;
  for (const Digest& key : keys) texts.push_back(to_hex(key));
  attempt([&] { backend_->touch(texts); });
}

void NamedFolder::erase(const Digest& key) {
  attempt([&] { backend_->erase({to_hex(key)}); });
}

void NamedFolder::erase_damaged(const Digest& key, const std::exception& error) {
  tell(kDamaged, message("has a damaged entry, which is dropped (", error.what(), ")"));
  erase(key);
}

}  // namespace tightkv::detail
