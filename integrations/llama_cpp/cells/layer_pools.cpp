#include "cells/layer_pools.h"

#include <algorithm>

#include "common/errors.h"

namespace tightkv::llama {
namespace {

Cache cache_for(const LayerShape& shape, const PageSettings& settings) {
  try {
    return Cache({.layers = {{.kv_heads = shape.heads,
                              .head_dim = shape.key_dim,
                              .value_dim = shape.value_dim,
                              .format = settings.format,
                              .value_format = settings.value_format,
                              .recent = settings.recent}},
                  .parallel_for = settings.parallel_for,
                  .skip_values = settings.skip_values});
  } catch (const std::invalid_argument& refusal) {
    throw Unservable(detail::message("no pages can be made for ", shape.heads, " heads of ",
                                     shape.key_dim, " channels"),
                     refusal.what());
  }
}

}  // namespace

void LayerPools::add(int layer, const LayerShape& shape) {
  const auto index = std::find_if(pools_.begin(), pools_.end(),
                                  [&](const Pool& pool) { return pool.shape == shape; }) -
                     pools_.begin();
  if (index == std::ssize(pools_)) pools_.push_back({shape, cache_for(shape, settings_)});
  served_.insert(std::lower_bound(served_.begin(), served_.end(), layer), layer);
  pool_of_[layer] = static_cast<int>(index);
}

std::size_t LayerPools::bytes() const {
  std::size_t total = 0;
  for (const Pool& pool : pools_) total += pool.cache.stats().bytes;
  return total;
}

}  // namespace tightkv::llama
