#pragma once

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "buffer/cache_types.h"
#include "cache/host_options.h"
#include "cells/cell_cache.h"
#include "graph/batch_follower.h"
#include "graph/team.h"
#include "host/host.h"
#include "plugin/status.h"
#include "system/mapping.h"

namespace tightkv::llama {

/// One of llama.cpp's caches: a buffer of tensors named `cache_k_l0`, `cache_v_l0` and so on, in
/// memory of the plugin's own. Hold `mutex` around every call but the static ones.
class CacheBuffer {
 public:
  /// What the `extra` of such a tensor points to.
  struct Member {
    CacheBuffer* owner = nullptr;
    ggml::Tensor* tensor = nullptr;
    Part part;
  };

  explicit CacheBuffer(const ggml::Host& host);

  /// Whether the name is that of a cache's tensor.
  static bool recognizes(const ggml::Tensor& tensor);

  /// Null unless the type is a CacheBuffer's.
  static CacheBuffer* of(ggml::BufferType* type);

  /// Until the cache is left, this type does not count as host memory. So no other back end reads
  /// the tensors unseen, and llama.cpp copies them through the buffer's functions.
  [[nodiscard]] ggml::BufferType* type() { return reinterpret_cast<ggml::BufferType*>(&type_); }

  void allocate(std::size_t bytes);
  [[nodiscard]] std::byte* base() const { return memory_.data(); }
  void adopt(ggml::Tensor& tensor);

  /// Whether its layers have no tensors of values.
  [[nodiscard]] bool is_latent() const {
    return members_.begin()->second[kValues].tensor == nullptr;
  }

  /// Null once the cache has been left to llama.cpp. No tensor is adopted after the first call.
  CellCache* cache();
  /// The same, but also null before that call.
  [[nodiscard]] CellCache* cache_if_started() { return cache_ ? &*cache_ : nullptr; }

  /// Puts every token back, for good, and says why. If they cannot be, nothing has changed.
  void leave(std::string_view why);

  void clear(std::byte value) noexcept;

  [[nodiscard]] const CacheOptions& settings() const { return settings_; }

  /// Prints what is news, and brings the status up to date.
  void announce() noexcept;

  std::mutex mutex;
  Team team;
  BatchFollower batches;
  bool last_read_was_whole = true;

 private:
  struct Type {
    std::array<void*, ggml::kMostBufferTypeWords> words{};
    CacheBuffer* owner = nullptr;
  };

  static const char* name_of(ggml::BufferType* type);
  void refuse(const Unservable& refusal);
  void start();
  void announce_layers(const CellCache& cache);
  void announce_leaving(std::string_view why_the_rest) const;
  [[nodiscard]] Rows rows_of(const ggml::Tensor& tensor, Side side) const;

  const ggml::Host& host_;
  Type type_;
  detail::system::Mapping memory_;
  std::map<int, std::array<Member, 2>> members_;  // By the model's layer, and by Side.
  detail::HostOptions asked_;
  std::array<CacheType, 2> types_;  // By Side.
  CacheOptions settings_;
  std::string refusal_;  // One that is known before the first graph.
  std::optional<CellCache> cache_;
  StatusEntry status_;
  std::atomic<bool> stock_ = false;  // It is refused or left.
  bool left_ = false;
  std::size_t token_bytes_ = 0;  // Of the layers announced, in float16.
  bool told_of_unlabelled_ = false;
  bool told_of_overflow_ = false;
};

}  // namespace tightkv::llama
