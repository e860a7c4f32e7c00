#pragma once

#include <optional>
#include <vector>

#include "host/host.h"
#include "tightkv/options.h"

namespace tightkv::llama {

struct MeasuredRope {
  Rope rope;
  float stretch = 1;  // Of the rotary channels, as under YaRN.
};

/// Finds what ROPE nodes do by having ggml compute small ones, so every kind of scaling comes out
/// right. It measures nodes that are alike once, and so must not outlive their graph.
class RopeMeter {
 public:
  explicit RopeMeter(const ggml::Host& host) : host_(host) {}

  /// Nothing if the node does more than turn and stretch the first channels.
  std::optional<MeasuredRope> measure(const ggml::Tensor& node);

 private:
  const ggml::Host& host_;
  std::vector<std::pair<const ggml::Tensor*, std::optional<MeasuredRope>>> measured_;
};

}  // namespace tightkv::llama
