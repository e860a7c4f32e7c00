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

  /// Nothing if the node does more than turn and stretch the first channels after those `skipped`,
  /// which is the same number for all nodes that are alike.
  std::optional<MeasuredRope> measure(const ggml::Tensor& node, std::int64_t skipped = 0);

 private:
  const ggml::Host& host_;
  std::vector<std::pair<const ggml::Tensor*, std::optional<MeasuredRope>>> measured_;
};

/// The result or leaf that a tensor is a reshaping of, or the tensor itself.
ggml::Tensor& unviewed(const ggml::Host& host, const ggml::Tensor& tensor);

/// The size of the Hadamard transform that a node is, as llama.cpp has for a quantized cache, or 0.
int hadamard_size(const ggml::Host& host, const ggml::Tensor& node);

}  // namespace tightkv::llama
