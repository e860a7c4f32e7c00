// The types that llama.cpp's -ctk and -ctv can name.
#pragma once

#include <optional>

#include "cells/block_type.h"
#include "host/host.h"
#include "tightkv/options.h"

namespace tightkv::llama {

/// Both are empty for float16.
struct CacheType {
  std::optional<BlockType> blocks{};
  std::optional<Format> limit{};  // The coarsest format that loses no more.
};

/// Throws Unservable.
CacheType cache_type(const ggml::Host& host, int type);

}  // namespace tightkv::llama
