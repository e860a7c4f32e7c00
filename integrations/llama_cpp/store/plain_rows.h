// The rows of a cache's tensor that is not served, through its buffer's own functions. As bytes, so
// many tokens' rows are [tokens][channels], or [channels][tokens] if the tensor is by channel.
#pragma once

#include <span>
#include <vector>

#include "store/anatomy.h"

namespace tightkv::llama {

detail::Bytes read_rows(const ggml::Tensor& tensor, bool by_channel, std::span<const Cell> cells);

/// The cells get the tokens of `rows` from the one numbered `first` on.
void write_rows(ggml::Tensor& tensor, bool by_channel, std::span<const Cell> cells,
                std::span<const std::byte> rows, std::size_t first);

/// The numbers of one of the tokens of `rows`.
std::vector<float> numbers_in(const ggml::Host& host, const ggml::Tensor& tensor, bool by_channel,
                              std::span<const std::byte> rows, std::size_t token);

}  // namespace tightkv::llama
