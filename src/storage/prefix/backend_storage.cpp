// Each part is a snapshot, whose extra bytes are the SHA-256 of its label.
#include "storage/prefix/part_storage.h"
#include "storage/sha256.h"
#include "storage/snapshot.h"

namespace tightkv::detail {
namespace {

/// Parts to a round trip. It bounds the memory that they take on their way.
constexpr std::size_t kBatchParts = 16;

class BackendStorage final : public PartStorage {
 public:
  BackendStorage(std::shared_ptr<CacheState> cache, std::shared_ptr<PrefixBackend> backend,
                 std::chrono::duration<double> timeout)
      : cache_(std::move(cache)),
        settings_{Settings::of_prefixes(cache_->options), Settings::of_store(cache_->options)},
        backend_(std::move(backend)),
        timeout_(timeout) {}

  std::set<Part> find(StoreCall& call, std::span<const Part> parts) override {
    std::set<Part> found;
    if (parts.empty()) return found;
    attempt(call, [&] {
      call.older.clear();
      PrefixBackend::Keys keys = keys_of(call, parts);
      if (settings_[kOwn].text() != settings_[kShared].text()) {
        for (const Part& part : parts) keys.push_back(to_hex(call.prefix->key(part, kOwn)));
      }
      const std::vector<bool> present = backend_->contains(keys);
      for (std::size_t i = 0; i < std::min(keys.size(), present.size()); ++i) {
        const Part& part = parts[i % parts.size()];
        if (present[i] && found.insert(part).second && i >= parts.size()) call.older.insert(part);
      }
    });
    return found;
  }

  void load(StoreCall& call, std::span<const Part> parts, LoadedParts& loaded) override {
    std::vector<Part> damaged;
    for_each_batch(call, parts, [&](std::span<const Part> batch) {
      std::vector<std::optional<PrefixBackend::Bytes>> values;
      if (!attempt(call, [&] { values = backend_->read(keys_of(call, batch)); })) return false;
      for (std::size_t i = 0; i < std::min(batch.size(), values.size()); ++i) {
        try {
          if (const auto& value = values[i])
            loaded.emplace(batch[i], parse(call, batch[i], *value));
        } catch (const NewerSnapshot& error) {
          call.complain(message("an entry is unusable, and is left alone (", error.what(), ")"));
        } catch (const SnapshotError& error) {
          call.complain(message("an entry is unusable, and is dropped (", error.what(), ")"));
          damaged.push_back(batch[i]);
        }
      }
      return true;
    });
    if (!damaged.empty()) attempt(call, [&] { backend_->erase(keys_of(call, damaged)); });
  }

  void add(StoreCall& call, std::span<const Part> parts, const SequenceState& sequence,
           std::size_t room) override {
    for_each_batch(call, parts, [&](std::span<const Part> batch) {
      std::vector<PrefixBackend::Bytes> values;
      for (const Part& part : batch) {
        MemorySink sink;
        write_snapshot(sink, *cache_, settings_[root_of(call, part)], cut_part(sequence, part),
                       sha256(call.prefix->label(part)));
        if (sink.written.size() > room) break;
        room -= sink.written.size();
        values.push_back(std::move(sink.written));
      }
      const PrefixBackend::Keys keys = keys_of(call, batch.first(values.size()));
      return !keys.empty() && attempt(call, [&] { backend_->write(keys, std::move(values)); }) &&
             keys.size() == batch.size();
    });
  }

  void touch(StoreCall& call, std::span<const Part> parts) override {
    if (!parts.empty()) attempt(call, [&] { backend_->touch(keys_of(call, parts)); });
  }

  void pin(StoreCall& call, const Digest& name, std::span<const Part> parts) override {
    attempt(call, [&] { backend_->pin(to_hex(name), keys_of(call, parts)); });
  }

  std::size_t trim(StoreCall& call, std::size_t max_bytes) override {
    std::size_t left = 0;
    attempt(call, [&] { left = backend_->trim(max_bytes); });
    return left;
  }

 private:
  static Root root_of(const StoreCall& call, const Part& part) {
    return part.kind == Part::kWhole || call.older.contains(part) ? kOwn : kShared;
  }

  static PrefixBackend::Keys keys_of(const StoreCall& call, std::span<const Part> parts) {
    PrefixBackend::Keys keys;
    for (const Part& part : parts)
      keys.push_back(to_hex(call.prefix->key(part, root_of(call, part))));
    return keys;
  }

  [[nodiscard]] bool late(const StoreCall& call) const {
    return std::chrono::steady_clock::now() - call.start >= timeout_;
  }

  /// Says whether it succeeded. A backend that has been waited for in vain is not called again.
  template <class Work>
  bool attempt(StoreCall& call, const Work& work) const {
    if (call.given_up) return false;
    try {
      work();
      return true;
    } catch (const std::runtime_error& error) {
      call.complain(error.what());
      call.given_up = late(call);
      return false;
    }
  }

  /// Goes on while `transfer(batch)` returns true, and there is time.
  template <class Transfer>
  void for_each_batch(StoreCall& call, std::span<const Part> parts,
                      const Transfer& transfer) const {
    for (std::size_t first = 0; first < parts.size(); first += kBatchParts) {
      if (late(call)) {
        return call.complain(
            message("it took more than its timeout of ", timeout_.count(), " s; raise timeout"));
      }
      if (!transfer(parts.subspan(first, std::min(kBatchParts, parts.size() - first)))) return;
    }
  }

  [[nodiscard]] std::shared_ptr<const OwnedContents> parse(const StoreCall& call, const Part& part,
                                                           std::span<const std::byte> value) const {
    std::vector<std::byte> extra;
    const Root root = root_of(call, part);
    PendingContents pending = read_snapshot(MemorySource(value), *cache_, settings_[root], extra,
                                            part.kind != Part::kWhole);
    const std::vector<std::byte> label = call.prefix->label(part, root);
    // Entries of earlier releases have the label itself.
    const auto hashed = sha256(label);
    const bool labelled =
        std::equal(extra.begin(), extra.end(), hashed.begin(), hashed.end()) || extra == label;
    if (!labelled || !holds_part(*cache_, pending, part)) {
      reject("holds other tokens than its key says");
    }
    return std::make_shared<const OwnedContents>(cache_, std::move(pending));
  }

  std::shared_ptr<CacheState> cache_;
  std::array<Settings, 2> settings_;  // For each root.
  std::shared_ptr<PrefixBackend> backend_;
  std::chrono::duration<double> timeout_;
};

}  // namespace

std::unique_ptr<PartStorage> backend_storage(std::shared_ptr<CacheState> cache,
                                             std::shared_ptr<PrefixBackend> backend,
                                             std::chrono::duration<double> timeout) {
  return std::make_unique<BackendStorage>(std::move(cache), std::move(backend), timeout);
}

}  // namespace tightkv::detail
