#include <list>
#include <map>
#include <mutex>

#include "storage/prefix/part_storage.h"

namespace tightkv::detail {
namespace {

class MemoryStorage final : public PartStorage {
 public:
  std::set<Part> find(StoreCall& call, std::span<const Part> parts) override {
    std::set<Part> found;
    const std::lock_guard lock(mutex_);
    for (const auto entry : entries_of(*call.prefix, parts)) found.insert(entry->part);
    return found;
  }

  void load(StoreCall& call, std::span<const Part> parts, LoadedParts& loaded) override {
    const std::lock_guard lock(mutex_);
    for (const auto entry : entries_of(*call.prefix, parts)) loaded[entry->part] = entry->pages;
  }

  void add(StoreCall& call, std::span<const Part> parts, const SequenceState& sequence,
           std::size_t room) override {
    Entries fresh;
    Index fresh_index;
    std::size_t bytes = 0;
    try {
      for (const Part& part : parts) {
        auto pages =
            std::make_shared<const OwnedContents>(sequence.cache, cut_part(sequence, part));
        if (pages->bytes() > room - bytes) break;
        bytes += pages->bytes();
        fresh.push_back({call.prefix->key(part), part, call.prefix, std::move(pages)});
        fresh_index.emplace(fresh.back().key, std::prev(fresh.end()));
      }
    } catch (const CacheFull& error) {
      call.complain(error.what());
    }
    const std::lock_guard lock(mutex_);
    for (const auto old : entries_of(*call.prefix, parts.first(fresh.size()))) erase(old);
    entries_.splice(entries_.begin(), fresh);
    index_.merge(fresh_index);
    bytes_ += bytes;
  }

  void touch(StoreCall& call, std::span<const Part> parts) override {
    const std::lock_guard lock(mutex_);
    const std::vector<Entries::iterator> used = entries_of(*call.prefix, parts);
    for (std::size_t i = used.size(); i-- > 0;)
      entries_.splice(entries_.begin(), entries_, used[i]);
  }

  void pin(StoreCall& call, const Digest& name, std::span<const Part> parts) override {
    std::set<Digest> keys;
    for (const Part& part : parts) keys.insert(call.prefix->key(part));
    const std::lock_guard lock(mutex_);
    if (keys.empty()) {
      pins_.erase(name);
    } else {
      pins_[name] = std::move(keys);
    }
  }

  std::size_t trim(StoreCall& /*call*/, std::size_t max_bytes) override {
    const std::lock_guard lock(mutex_);
    for (auto next = entries_.end(); bytes_ > max_bytes && next != entries_.begin();) {
      const auto oldest = std::prev(next);
      const auto protects = [&](const auto& pin) { return pin.second.contains(oldest->key); };
      if (std::any_of(pins_.begin(), pins_.end(), protects)) {
        next = oldest;
      } else {
        erase(oldest);
      }
    }
    return bytes_;
  }

 private:
  struct Entry {
    Digest key;
    Part part;
    std::shared_ptr<const Prefix> prefix;  // That of the call that stored it.
    std::shared_ptr<const OwnedContents> pages;
  };
  using Entries = std::list<Entry>;
  using Index = std::multimap<Digest, Entries::iterator>;

  /// Those that exist. A key only narrows the search; every token up to the part's end decides.
  std::vector<Entries::iterator> entries_of(const Prefix& prefix, std::span<const Part> parts) {
    std::vector<Entries::iterator> found;
    std::map<const Prefix*, std::int64_t> shared_lengths;
    for (const Part& part : parts) {
      for (auto [at, end] = index_.equal_range(prefix.key(part)); at != end; ++at) {
        const Entry& entry = *at->second;
        if (entry.part != part) continue;
        const auto [shared, is_new] = shared_lengths.try_emplace(entry.prefix.get());
        if (is_new) shared->second = prefix.shared_length(*entry.prefix);
        if (shared->second >= part.end) found.push_back(at->second);
      }
    }
    return found;
  }

  void erase(Entries::iterator entry) noexcept {
    auto at = index_.lower_bound(entry->key);
    while (at->second != entry) ++at;
    index_.erase(at);
    bytes_ -= entry->pages->bytes();
    entries_.erase(entry);
  }

  std::mutex mutex_;
  Entries entries_;  // Most recently used first.
  Index index_;
  std::map<Digest, std::set<Digest>> pins_;
  std::size_t bytes_ = 0;
};

}  // namespace

std::unique_ptr<PartStorage> memory_storage() { return std::make_unique<MemoryStorage>(); }

}  // namespace tightkv::detail
