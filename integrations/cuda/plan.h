// The host's part of a call, which needs no CUDA.
#pragma once

#include "thread_body.h"
#include "tightkv/ops.h"
#include "vllm/kv_cache_dtype.h"

namespace tightkv::detail {

/// Checks all that can be checked without reading device memory.
inline DeviceWrite plan_device_write(const DeviceStream& keys, const DeviceStream& values,
                                     const Array& slot_mapping, std::string_view kv_cache_dtype) {
  const ops::ReshapeAndCacheFlash checked(keys.tokens, values.tokens, slot_mapping, keys.scales,
                                          values.scales, kv_cache_dtype, keys.pool, values.pool);
  const std::optional<Element> float8 = parse_kv_cache_dtype(kv_cache_dtype);
  if (!float8 &&
      (keys.tokens.element != keys.pool.element || values.tokens.element != values.pool.element)) {
    refuse(R"(with kv_cache_dtype "auto" on a GPU, tokens and pools must have the same type; )",
           "convert key and value");
  }
  return {keys, values, slot_mapping, float8.has_value(), float8 ? float8_type(*float8) : Float8{}};
}

}  // namespace tightkv::detail
