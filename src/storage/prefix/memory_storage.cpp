#include <list>
#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "storage/prefix/held_bytes.h"
#include "storage/prefix/part_storage.h"

namespace tightkv::detail {
namespace {

class MemoryStorage final : public PartStorage {
 public:
  std::set<Part> find(StoreCall& call, std::span<const Part> parts) override {
    std::set<Part> found;
    const std::lock_guard lock(mutex_);
    for (const auto entry : entries_of(*call.prefix, parts)) found.insert(found.end(), entry->part);
    return found;
  }

  void load(StoreCall& call, std::span<const Part> parts, LoadedParts& loaded) override {
    const std::lock_guard lock(mutex_);
    for (const auto entry : entries_of(*call.prefix, parts)) loaded[entry->part] = entry->pages;
  }

  void add(StoreCall& call, std::span<const Part> parts, const SequenceState& sequence,
           std::size_t room) override {
    Entries fresh;
    try {
      for (const Part& part : parts) {
        auto pages = pages_of(sequence, part);
        if (pages->bytes() > room) break;
        room -= pages->bytes();
        fresh.push_back({part, call.prefix->label(part), call.prefix->key(part), std::move(pages)});
      }
    } catch (const CacheFull& error) {
      call.complain(error.what());
    }
    const std::lock_guard lock(mutex_);
    admit(*call.prefix, fresh);
  }

  void touch(StoreCall& call, std::span<const Part> parts) override {
    const std::lock_guard lock(mutex_);
    const Found used = entries_of(*call.prefix, parts);
    for (std::size_t i = used.size(); i-- > 0;) {
      if (used[i]->pins == 0) unpinned_.splice(unpinned_.begin(), unpinned_, used[i]);
    }
  }

  void pin(StoreCall& call, const Digest& name, std::span<const Part> parts) override {
    const std::lock_guard lock(mutex_);
    Found now = entries_of(*call.prefix, parts);
    const auto pin = pins_.try_emplace(name).first;
    for (const auto entry : now) {
      if (entry->pins++ == 0) pinned_.splice(pinned_.begin(), unpinned_, entry);
    }
    const Found before = std::exchange(pin->second, std::move(now));
    for (std::size_t i = before.size(); i-- > 0;) {
      if (--before[i]->pins == 0) unpinned_.splice(unpinned_.begin(), pinned_, before[i]);
    }
    if (pin->second.empty()) pins_.erase(pin);
  }

  std::size_t trim(StoreCall& /*call*/, std::size_t max_bytes) override {
    const std::lock_guard lock(mutex_);
    while (bytes() > max_bytes && !unpinned_.empty()) erase(std::prev(unpinned_.end()));
    return bytes();
  }

 private:
  /// Its label has its own tokens, and the entry `before` it vouches for all the earlier ones.
  struct Entry {
    Part part;
    std::vector<std::byte> label;
    Digest key;
    std::shared_ptr<const OwnedContents> pages;
    std::uint64_t serial = 0;
    std::uint64_t before = 0;  // The serial of the previous step's part without a window, if any.
    std::size_t pins = 0;

    [[nodiscard]] std::size_t own_bytes() const {
      constexpr std::size_t kNodeBytes = 128;  // In the list and the index, and malloc's headers.
      return sizeof(Entry) + sizeof(OwnedContents) + kNodeBytes + label.size();
    }
  };
  using Entries = std::list<Entry>;
  using Found = std::vector<Entries::iterator>;
  using Serials = std::map<std::int64_t, std::uint64_t>;  // Of one prefix's steps, by their ends.

  /// A full cache can still share the pages that it has.
  static std::shared_ptr<const OwnedContents> pages_of(const SequenceState& sequence,
                                                       const Part& part) try {
    return std::make_shared<const OwnedContents>(sequence.cache, cut_part(sequence, part));
  } catch (const CacheFull&) {
    return std::make_shared<const OwnedContents>(sequence.cache,
                                                 cut_part(sequence, part, /*with_scores=*/false));
  }

  [[nodiscard]] std::size_t bytes() const { return held_.total() + entry_bytes_; }

  /// A key only narrows the search.
  std::optional<Entries::iterator> entry_after(std::uint64_t before, const Prefix& prefix,
                                               const Part& part) {
    const std::vector<std::byte> label = prefix.label(part);
    for (auto [at, end] = index_.equal_range(prefix.key_of(label)); at != end; ++at) {
      if (at->second->before == before && at->second->label == label) return at->second;
    }
    return std::nullopt;
  }

  /// The serial of the step that ends at `end`; none if it or an earlier one is missing.
  std::optional<std::uint64_t> serial_at(const Prefix& prefix, std::int64_t end, Serials& known) {
    known.try_emplace(0, 0);
    while (known.rbegin()->first < end) {
      const auto [reached, serial] = *known.rbegin();
      const std::int64_t next = reached + (end - reached - 1) % kPageTokens + 1;
      const auto entry = entry_after(serial, prefix, Steps::full(next, 0));
      if (!entry) return std::nullopt;
      known.emplace_hint(known.end(), next, (*entry)->serial);
    }
    return known.at(end);
  }

  /// Those that exist.
  Found entries_of(const Prefix& prefix, std::span<const Part> parts) {
    Found found;
    Serials known;
    for (const Part& part : parts) {
      const auto before = serial_at(prefix, part.begin(), known);
      const auto entry = before ? entry_after(*before, prefix, part) : std::nullopt;
      if (entry) found.push_back(*entry);
    }
    return found;
  }

  /// Takes all of the entries that it can use or, if it throws, none.
  void admit(const Prefix& prefix, Entries& fresh) {
    Serials known;
    std::size_t admitted = 0;
    try {
      for (auto next = fresh.begin(); next != fresh.end();) {
        const auto entry = next++;
        const auto before = serial_at(prefix, entry->part.begin(), known);
        if (!before) continue;
        if (const auto old = entry_after(*before, prefix, entry->part)) {
          // A whole sequence comes alone, and replaces. A step is another thread's equal.
          if (entry->part.kind == Part::kWhole) replace_pages(**old, entry->pages);
          continue;
        }
        entry->before = *before;
        insert(fresh, entry);
        ++admitted;
      }
    } catch (...) {
      while (admitted-- > 0) erase(unpinned_.begin());
      throw;
    }
  }

  void replace_pages(Entry& entry, std::shared_ptr<const OwnedContents>& pages) {
    held_.add(pages->contents());
    held_.remove(entry.pages->contents());
    entry.pages.swap(pages);
  }

  void insert(Entries& from, Entries::iterator entry) {
    const auto indexed = index_.emplace(entry->key, entry);
    try {
      held_.add(entry->pages->contents());
    } catch (...) {
      index_.erase(indexed);
      throw;
    }
    entry->serial = ++last_serial_;
    entry_bytes_ += entry->own_bytes();
    unpinned_.splice(unpinned_.begin(), from, entry);
  }

  void erase(Entries::iterator entry) noexcept {
    auto at = index_.equal_range(entry->key).first;
    while (at->second != entry) ++at;
    index_.erase(at);
    held_.remove(entry->pages->contents());
    entry_bytes_ -= entry->own_bytes();
    unpinned_.erase(entry);
  }

  std::mutex mutex_;
  Entries unpinned_;  // Most recently used first.
  Entries pinned_;
  std::unordered_multimap<Digest, Entries::iterator, DigestHash> index_;
  std::unordered_map<Digest, Found, DigestHash> pins_;
  HeldBytes held_;
  std::size_t entry_bytes_ = 0;
  std::uint64_t last_serial_ = 0;
};

}  // namespace

std::unique_ptr<PartStorage> memory_storage() { return std::make_unique<MemoryStorage>(); }

}  // namespace tightkv::detail
