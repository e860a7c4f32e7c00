#pragma once

#include "host/host.h"

namespace tightkv::llama {

using Compute = ggml::Status (*)(ggml::Backend*, ggml::Graph*);

/// Computes a graph with `stock`, but attention over the caches that are taken over with tightkv.
/// The graph is as it was afterwards.
ggml::Status compute_graph(const ggml::Host& host, Compute stock, ggml::Backend* backend,
                           ggml::Graph* graph);

}  // namespace tightkv::llama
