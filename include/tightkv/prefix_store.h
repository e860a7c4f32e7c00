#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tightkv/cache.h"
#include "tightkv/export.h"

namespace tightkv {

namespace detail {
class Store;
}

/// Somewhere outside the process for a PrefixStore's entries, such as a database. It need not be
/// reliable: all that it returns is verified. Any thread may call it. A call limits its own time,
/// and reports failure by throwing std::runtime_error.
class TIGHTKV_API PrefixBackend {
 public:
  using Keys = std::vector<std::string>;  ///< 32 hexadecimal digits each.
  using Bytes = std::vector<std::byte>;

  virtual ~PrefixBackend() = default;

  virtual std::vector<bool> contains(const Keys& keys) = 0;
  virtual std::vector<std::optional<Bytes>> read(const Keys& keys) = 0;
  virtual void write(const Keys& keys, std::vector<Bytes> values) = 0;
  virtual void erase(const Keys& keys) = 0;

  /// Makes these the most recently used entries, and the first of them the most recent of all.
  virtual void touch(const Keys& keys) = 0;

  /// Sets the entries that the pin of this name protects from `trim`; none removes the pin.
  virtual void pin(const std::string& name, const Keys& keys) = 0;

  /// Erases the least recently used entries down to `max_bytes`. Returns the bytes that are left.
  virtual std::size_t trim(std::size_t max_bytes) = 0;
};

/// With neither a directory nor a backend, the store is in memory, and its pages are the cache's.
struct PrefixStoreOptions {
  std::filesystem::path directory{};
  std::shared_ptr<PrefixBackend> backend{};
  std::size_t max_bytes = 2'000'000'000;
  /// A call starts no transfer after this long, and waits no longer for one.
  std::chrono::duration<double> timeout{5.0};
  /// Told of a store that is damaged, full, slow or down. By default it goes to standard error.
  std::function<void(std::string_view)> warn{};
};

struct PrefixStats {
  std::size_t hits = 0;  ///< Of this store's lookups, those that found tokens.
  std::size_t misses = 0;
  std::size_t hit_tokens = 0;
  std::size_t bytes = 0;  ///< Of all entries, whoever stored them.
};

/// Finds the pages of a prompt that has been computed before. Prefixes with different `salt` never
/// match. Threads may share a store, and a copy refers to the same one.
class TIGHTKV_API PrefixStore {
 public:
  using TokenIds = std::span<const std::int64_t>;

  explicit PrefixStore(const Cache& cache, const PrefixStoreOptions& options = {});

  /// Stores as much of `tokens` as every layer of `sequence` has seen, or nothing if it has been
  /// evicted from. Returns how many of them can now be found.
  std::int64_t put(TokenIds tokens, const Sequence& sequence, std::string_view salt = {});

  /// The longest stored prefix, to within a page and short of the last token. It may be empty.
  [[nodiscard]] Sequence get(TokenIds tokens, std::string_view salt = {});

  /// These store a sequence of exactly these tokens as it is, evicted or not, with its policy's
  /// state, and find all of it or nothing.
  std::int64_t put_whole(TokenIds tokens, const Sequence& sequence, std::string_view salt = {});
  [[nodiscard]] Sequence get_whole(TokenIds tokens, std::string_view salt = {});

  /// Keeps what is now stored of `tokens`, whatever the limit, until they are unpinned. Returns how
  /// many of them that is.
  std::int64_t pin(TokenIds tokens, std::string_view salt = {});
  void unpin(TokenIds tokens, std::string_view salt = {});

  /// Drops every entry that is not pinned.
  void clear();

  [[nodiscard]] PrefixStats stats() const;

 private:
  [[nodiscard]] detail::Store& store() const;

  std::shared_ptr<detail::Store> store_;
};

}  // namespace tightkv
