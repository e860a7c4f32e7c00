// What `tightkv status` shows of this process.
#pragma once

#include <cstdint>
#include <vector>

#include "tightkv/options.h"

namespace tightkv::llama {

struct Figures {
  std::int64_t tokens = 0;
  std::int64_t bytes = 0;
  std::int64_t float16_bytes = 0;
  std::int64_t reused_tokens = 0;
};

/// One cache's share of it, for as long as this lives.
class StatusEntry {
 public:
  StatusEntry();
  ~StatusEntry();
  StatusEntry(const StatusEntry&) = delete;
  StatusEntry& operator=(const StatusEntry&) = delete;

  /// `layers` are the model's numbers of those that are served, and ascend.
  void serve(std::vector<int> layers, const LayerOptions& settings) noexcept;
  void update(const Figures& figures) noexcept;

 private:
  friend void count_reused(std::int64_t tokens) noexcept;
  static void publish() noexcept;

  std::vector<int> layers_;
  Format format_ = Format::kExact;
  Format value_format_ = Format::kExact;
  Figures figures_;
};

/// So many more tokens have come from a store.
void count_reused(std::int64_t tokens) noexcept;

bool serves_any_cache() noexcept;

}  // namespace tightkv::llama
