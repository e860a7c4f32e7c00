// The functions of a ggml buffer that holds one of llama.cpp's caches.
#pragma once

#include "buffer/cache_buffer.h"

namespace tightkv::llama {

/// From now on, a CPU buffer whose first tensor is a cache's becomes a CacheBuffer.
void watch_buffers(const ggml::Host& host);

/// Null unless the tensor is, or is a view of, one of a CacheBuffer.
const CacheBuffer::Member* member_of(const ggml::Tensor* tensor);

}  // namespace tightkv::llama
