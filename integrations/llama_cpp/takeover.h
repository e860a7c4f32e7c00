#pragma once

#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "cells/cell_cache.h"
#include "host/host.h"
#include "round.h"
#include "team.h"

namespace tightkv::llama {

/// One of llama.cpp's caches, which is a buffer of tensors named `cache_k_l0`, `cache_v_l0` and so
/// on, for as long as tightkv stands behind it. Hold `mutex` around every call.
class Takeover {
 public:
  /// What the `extra` of such a tensor points to.
  struct Member {
    Takeover* owner = nullptr;
    ggml::Tensor* tensor = nullptr;
    Part part;
  };

  Takeover(const ggml::Host& host, ggml::Buffer* buffer);

  /// Whether the name is that of a cache's tensor.
  static bool recognizes(const ggml::Tensor& tensor);
  void adopt(ggml::Tensor& tensor);

  /// Null once the cache has been left to llama.cpp. No tensor is adopted after the first call.
  CellCache* cache();

  /// Puts every token back, for good, and says why. If that throws, nothing has changed.
  void leave(std::string_view why);

  void forget_everything() noexcept;

  /// Says which layers are served, if a batch has been through them and that is news.
  void announce();

  std::mutex mutex;
  Team team;
  Rounds rounds;

 private:
  void start();
  [[nodiscard]] CellTable table();

  const ggml::Host& host_;
  ggml::Buffer* buffer_;
  std::map<int, std::array<Member, 2>> members_;  // By the model's layer, and by Side.
  PageSettings settings_;
  std::string refusal_;  // Of the settings.
  std::optional<CellCache> cache_;
  bool left_ = false;
  std::size_t layers_announced_ = 0;
};

}  // namespace tightkv::llama
