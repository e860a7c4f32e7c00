// The tokens and positions of the batch that this thread is computing. They are named inputs of
// the graph, which overwrites them, and may be in an earlier piece of it than the cache is.
#pragma once

#include <cstddef>
#include <span>

#include "cells/cell.h"
#include "host/host.h"

namespace tightkv::llama {

/// Call with every piece, before it is computed.
void note_inputs(const ggml::Host& host, std::span<ggml::Tensor* const> nodes);

/// The token at `row` of a batch of so many `rows`.
Token input_token(std::size_t row, std::size_t rows);

}  // namespace tightkv::llama
