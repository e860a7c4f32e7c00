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
struct Visit {
  std::shared_ptr<const Prefix> prefix;
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
  std::string trouble{};  // The first thing that went wrong, for the call's one warning.
  bool given_up = false;  // On a backend that did not answer in time.

  void complain(std::string_view text) {
    if (trouble.empty()) trouble = text;
  }
};

/// Parts belong to the visit's prefix. A shelf that fails complains, and acts as if it were empty.
class Shelf {
 public:
  virtual ~Shelf() = default;

  virtual std::set<Part> find(Visit& visit, std::span<const Part> parts) = 0;

  /// Adds to `loaded` those of the parts that it can.
  virtual void load(Visit& visit, std::span<const Part> parts, LoadedParts& loaded) = 0;

  /// Cuts the parts from a sequence and keeps them, in order, for as long as they fit in `room`.
  virtual void add(Visit& visit, std::span<const Part> parts, const SequenceState& sequence,
                   std::size_t room) = 0;

  /// These do what those of PrefixBackend do.
  virtual void touch(Visit& visit, std::span<const Part> parts) = 0;
  virtual void pin(Visit& visit, const Digest& name, std::span<const Part> parts) = 0;
  virtual std::size_t trim(Visit& visit, std::size_t max_bytes) = 0;
};

std::unique_ptr<Shelf> memory_shelf();

std::unique_ptr<Shelf> backend_shelf(std::shared_ptr<CacheState> cache,
                                     std::shared_ptr<PrefixBackend> backend,
                                     std::chrono::duration<double> timeout);

}  // namespace tightkv::detail
