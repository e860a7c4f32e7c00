// Where a store keeps its parts: as pages of the cache, or as snapshots in a backend.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "storage/prefix/prefix.h"
#include "storage/prefix/splice.h"
#include "tightkv/prefix_store.h"

namespace tightkv::detail {

/// One call to a store.
struct StoreCall {
  std::shared_ptr<const Prefix> prefix;
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
  std::string trouble{};   // The first thing that went wrong, for the call's one warning.
  bool given_up = false;   // On a backend that did not answer in time.
  std::set<Part> older{};  // The steps that were found only under the cache's own root.

  void complain(std::string_view text) {
    if (trouble.empty()) trouble = text;
  }
};

/// Parts belong to the call's prefix. Storage that fails complains, and acts as if it were empty.
class PartStorage {
 public:
  virtual ~PartStorage() = default;

  virtual std::set<Part> find(StoreCall& call, std::span<const Part> parts) = 0;

  /// Adds to `loaded` those of the parts that it can.
  virtual void load(StoreCall& call, std::span<const Part> parts, LoadedParts& loaded) = 0;

  /// Cuts the parts from a sequence and keeps them, in order, for as long as they fit in `room`.
  virtual void add(StoreCall& call, std::span<const Part> parts, const SequenceState& sequence,
                   std::size_t room) = 0;

  /// These do what those of PrefixBackend do.
  virtual void touch(StoreCall& call, std::span<const Part> parts) = 0;
  virtual void pin(StoreCall& call, const Digest& name, std::span<const Part> parts) = 0;
  virtual std::size_t trim(StoreCall& call, std::size_t max_bytes) = 0;
};

std::unique_ptr<PartStorage> memory_storage();

std::unique_ptr<PartStorage> backend_storage(std::shared_ptr<CacheState> cache,
                                             std::shared_ptr<PrefixBackend> backend,
                                             std::chrono::duration<double> timeout);

}  // namespace tightkv::detail
