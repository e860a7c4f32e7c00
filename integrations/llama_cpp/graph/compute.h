#pragma once

#include "graph/inputs.h"

namespace tightkv::llama {

using Compute = ggml::Status (*)(ggml::Backend*, ggml::Graph*);

/// Computes a graph with `stock`, but attention over the caches that are taken over with tightkv.
/// The graph is as it was afterwards. If only some tokens are `wanted`, its other nodes have been
/// cut down to those, and the inputs of the whole have been noted.
ggml::Status compute_graph(const ggml::Host& host, Compute stock, ggml::Backend* backend,
                           ggml::Graph* graph, Wanted wanted = {});

/// Has the caches of a whole graph decide now which layers they serve, as computing it would.
/// Returns whether they all have.
bool settle_caches(const ggml::Host& host, std::span<ggml::Tensor* const> nodes);

}  // namespace tightkv::llama
