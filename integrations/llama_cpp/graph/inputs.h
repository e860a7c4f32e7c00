// The tokens and positions of the batch that this thread is computing. They are named inputs of
// the graph, which overwrites them, and may be in an earlier piece of it than the cache is.
#pragma once

#include <cstddef>
#include <span>

#include "cells/cell.h"
#include "host/host.h"

namespace tightkv::llama {

/// A flag for each of a batch's tokens that is to be computed. With none, all are.
using Wanted = std::span<const std::uint8_t>;

/// Call with every piece, before it is computed.
void note_inputs(const ggml::Host& host, std::span<ggml::Tensor* const> nodes);

/// The token at `row` of a batch of so many `rows`.
Token input_token(std::size_t row, std::size_t rows);

}  // namespace tightkv::llama
