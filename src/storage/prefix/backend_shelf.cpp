// Each part is a snapshot, whose extra bytes are its label.
#include "storage/prefix/shelf.h"
#include "storage/snapshot.h"

namespace tightkv::detail {
namespace {

/// Parts to a round trip. It bounds the memory that they take on their way.
constexpr std::size_t kBatchParts = 16;

class BackendShelf final : public Shelf {
 public:
  BackendShelf(std::shared_ptr<CacheState> cache, std::shared_ptr<PrefixBackend> backend,
               std::chrono::duration<double> timeout)
      : cache_(std::move(cache)),
        settings_(cache_->options),
        backend_(std::move(backend)),
        timeout_(timeout) {}

  std::set<Part> find(Visit& visit, std::span<const Part> parts) override {
    std::set<Part> found;
    if (parts.empty()) return found;
    attempt(visit, [&] {
      const std::vector<bool> present = backend_->contains(keys_of(visit, parts));
      for (std::size_t i = 0; i < std::min(parts.size(), present.size()); ++i) {
        if (present[i]) found.insert(parts[i]);
      }
    });
    return found;
  }

  void load(Visit& visit, std::span<const Part> parts, LoadedParts& loaded) override {
    std::vector<Part> damaged;
    for_each_batch(visit, parts, [&](std::span<const Part> batch) {
      std::vector<std::optional<PrefixBackend::Bytes>> values;
      if (!attempt(visit, [&] { values = backend_->read(keys_of(visit, batch)); })) return false;
      for (std::size_t i = 0; i < std::min(batch.size(), values.size()); ++i) {
        try {
          if (const auto& value = values[i])
            loaded.emplace(batch[i], parse(visit, batch[i], *value));
        } catch (const SnapshotError& error) {
          visit.complain(message("an entry is unusable, and is dropped (", error.what(), ")"));
          damaged.push_back(batch[i]);
        }
      }
      return true;
    });
    if (!damaged.empty()) attempt(visit, [&] { backend_->erase(keys_of(visit, damaged)); });
  }

  void add(Visit& visit, std::span<const Part> parts, const SequenceState& sequence,
           std::size_t room) override {
    for_each_batch(visit, parts, [&](std::span<const Part> batch) {
      std::vector<PrefixBackend::Bytes> values;
      for (const Part& part : batch) {
        MemorySink sink;
        write_snapshot(sink, *cache_, settings_, cut_part(sequence, part),
                       visit.prefix->label(part));
        if (sink.written.size() > room) break;
        room -= sink.written.size();
        values.push_back(std::move(sink.written));
      }
      const PrefixBackend::Keys keys = keys_of(visit, batch.first(values.size()));
      return !keys.empty() && attempt(visit, [&] { backend_->write(keys, std::move(values)); }) &&
             keys.size() == batch.size();
    });
  }

  void touch(Visit& visit, std::span<const Part> parts) override {
    if (!parts.empty()) attempt(visit, [&] { backend_->touch(keys_of(visit, parts)); });
  }

  void pin(Visit& visit, const Digest& name, std::span<const Part> parts) override {
    attempt(visit, [&] { backend_->pin(to_hex(name), keys_of(visit, parts)); });
  }

  std::size_t trim(Visit& visit, std::size_t max_bytes) override {
    std::size_t left = 0;
    attempt(visit, [&] { left = backend_->trim(max_bytes); });
    return left;
  }

 private:
  static PrefixBackend::Keys keys_of(const Visit& visit, std::span<const Part> parts) {
    PrefixBackend::Keys keys;
    for (const Part& part : parts) keys.push_back(to_hex(visit.prefix->key(part)));
    return keys;
  }

  [[nodiscard]] bool late(const Visit& visit) const {
    return std::chrono::steady_clock::now() - visit.start >= timeout_;
  }

  /// Says whether the call worked. A backend that has been waited for in vain is not called again.
  template <class Call>
  bool attempt(Visit& visit, const Call& call) const {
    if (visit.given_up) return false;
    try {
      call();
      return true;
    } catch (const std::runtime_error& error) {
      visit.complain(error.what());
      visit.given_up = late(visit);
      return false;
    }
  }

  /// Goes on while `transfer(batch)` returns true, and there is time.
  template <class Transfer>
  void for_each_batch(Visit& visit, std::span<const Part> parts, const Transfer& transfer) const {
    for (std::size_t first = 0; first < parts.size(); first += kBatchParts) {
      if (late(visit)) {
        return visit.complain(
            message("it took more than its timeout of ", timeout_.count(), " s; raise timeout"));
      }
      if (!transfer(parts.subspan(first, std::min(kBatchParts, parts.size() - first)))) return;
    }
  }

  [[nodiscard]] std::shared_ptr<const Held> parse(const Visit& visit, const Part& part,
                                                  std::span<const std::byte> value) const {
    std::vector<std::byte> label;
    Draft draft = read_snapshot(MemorySource(value), *cache_, settings_, label);
    if (label != visit.prefix->label(part) || !holds_part(*cache_, draft, part)) {
      reject("holds other tokens than its key says");
    }
    return std::make_shared<const Held>(cache_, std::move(draft));
  }

  std::shared_ptr<CacheState> cache_;
  Settings settings_;
  std::shared_ptr<PrefixBackend> backend_;
  std::chrono::duration<double> timeout_;
};

}  // namespace

std::unique_ptr<Shelf> backend_shelf(std::shared_ptr<CacheState> cache,
                                     std::shared_ptr<PrefixBackend> backend,
                                     std::chrono::duration<double> timeout) {
  return std::make_unique<BackendShelf>(std::move(cache), std::move(backend), timeout);
}

}  // namespace tightkv::detail
