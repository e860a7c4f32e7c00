// The functions of a ggml buffer that holds one of llama.cpp's caches.
#pragma once

#include "takeover.h"

namespace tightkv::llama {

/// From now on, a CPU buffer is taken over as soon as a cache's tensor is placed in it.
void watch_buffers(const ggml::Host& host);

/// The type that such a buffer gets. It does not count as host memory, so no other back end reads
/// the tensors unseen, and llama.cpp copies them through the buffer's functions.
ggml::BufferType* cache_buffer_type();

/// Null unless the tensor is, or is a view of, one of a cache that is taken over.
const Takeover::Member* member_of(const ggml::Tensor* tensor);

}  // namespace tightkv::llama
