// ggml cuts a graph into pieces, and hands each to its own device. With a store, the first piece
// stands for the whole: the batch is named and looked up then, and stored after the last.
#pragma once

#include "graph/compute.h"

namespace tightkv::llama {

/// As `compute_graph`, for a back end of any device.
ggml::Status compute_with_store(const ggml::Host& host, Compute stock, ggml::Backend* backend,
                                ggml::Graph* piece);

}  // namespace tightkv::llama
