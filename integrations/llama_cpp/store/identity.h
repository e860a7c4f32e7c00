// What a graph does to a token, as a digest: every byte of its weights, and each operation on the
// way to a cache, with its parameters. So adapters, their scales, control vectors and RoPE's
// settings all count. The size of the batch does not, nor which device computes it.
#pragma once

#include <string>
#include <vector>

#include "store/anatomy.h"

namespace tightkv::llama {

struct Identity {
  /// Throws Unservable.
  Identity(const ggml::Host& host, const Anatomy& graph);

  detail::Digest of_caches{};
  /// None if the outputs depend on more than the tokens, as when the graph samples.
  std::optional<detail::Digest> of_outputs;
  std::vector<ModelFile> files;
};

/// For each token, a digest of `identity` and of the token's share of the graph's inputs.
std::vector<detail::Digest> digests_of_tokens(const ggml::Host& host, const Anatomy& graph,
                                              const detail::Digest& identity);

}  // namespace tightkv::llama
