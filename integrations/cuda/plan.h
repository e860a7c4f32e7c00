// The host's part of a call, which needs no CUDA.
#pragma once

#include "thread_body.h"
#include "tightkv/ops.h"
#include "vllm/kv_cache_dtype.h"
#include "vllm/pools.h"

namespace tightkv::detail {

/// Checks all that can be checked without reading device memory.
inline DeviceWrite plan_device_write(DeviceStream keys, DeviceStream values,
                                     const Array& slot_mapping, std::string_view kv_cache_dtype) {
  const ops::ReshapeAndCacheFlash checked(keys.tokens, values.tokens, slot_mapping, keys.scales,
                                          values.scales, kv_cache_dtype, keys.pool, values.pool);
  const std::optional<Element> float8 = float8_of(kv_cache_dtype);
  if (!float8 &&
      (keys.tokens.element != keys.pool.element || values.tokens.element != values.pool.element)) {
    refuse("on a GPU, tokens and pools of floats must have the same type; ",
           "convert key and value");
  }
  keys.scales = scales_for(keys.scales);
  values.scales = scales_for(values.scales);
  return {keys, values, slot_mapping, float8.has_value(), float8 ? float8_type(*float8) : Float8{}};
}

}  // namespace tightkv::detail
