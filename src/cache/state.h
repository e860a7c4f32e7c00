// What stands behind the public Cache and Sequence.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "eviction/policy.h"
#include "lanes/layer_ref.h"
#include "tightkv/cache.h"

namespace tightkv::detail {

struct CacheState {
  explicit CacheState(const CacheOptions& given);

  /// Refuses a layer that does not exist.
  [[nodiscard]] const LayerConfig& config(int layer) const;

  /// Those of a sequence that has seen nothing.
  [[nodiscard]] std::vector<Layer> empty_layers() const;

  CacheOptions options;  // These two change only in `set_rope`.
  std::vector<LayerConfig> layers;
  ActivePolicy policy;
  Runtime runtime;
  std::atomic<std::size_t> open_sequences{0};
};

struct SequenceState {
  /// Becomes an owner of every block in `contents`, which has a lane for each head of each layer.
  SequenceState(std::shared_ptr<CacheState> owner, std::vector<Layer> contents);
  ~SequenceState() { close(); }
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;

  void close() noexcept;
  void check_open() const;

  /// That of the longest layer.
  [[nodiscard]] std::int64_t length() const;

  /// Refuses a layer, or a head, that does not exist.
  LayerRef layer(int index);
  Lane& lane(int layer_index, int head);

  const std::shared_ptr<CacheState> cache;
  std::mutex mutex;                               // Guards everything below.
  std::vector<Layer> layers;                      // Empty once closed.
  std::vector<std::int64_t> protected_positions;  // Ascending.
};

/// The library's way into the public handles.
struct Access {
  /// These refuse a handle that has been moved from.
  static SequenceState& state(const Sequence& sequence);
  static const std::shared_ptr<CacheState>& state(const Cache& cache);

  static Sequence wrap(std::unique_ptr<SequenceState> state) { return Sequence(std::move(state)); }
};

/// A sequence that is open, and this thread's alone.
class LockedSequence {
 public:
  explicit LockedSequence(const Sequence& sequence)
      : state_(Access::state(sequence)), lock_(state_.mutex, std::defer_lock) {
    check_not_scoring();
    lock_.lock();
    state_.check_open();
  }

  SequenceState& operator*() const { return state_; }
  SequenceState* operator->() const { return &state_; }

 private:
  SequenceState& state_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace tightkv::detail
