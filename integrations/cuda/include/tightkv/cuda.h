#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <string_view>

#include "tightkv/array.h"

namespace tightkv::cuda {

/// Bits of a call's `refusal`.
enum Refusal : std::int32_t {
  kSlotOutOfRange = 1,
  kScaleNotPositive = 2,
};

/// Queues `ops::reshape_and_cache_flash` on `stream`, for arrays in device memory. Pools of floats
/// must have the tokens' own type, and slots must be distinct.
///
/// The caller selects the device, with cudaSetDevice. It must be that of the stream and the arrays.
///
/// Bad types and shapes throw std::invalid_argument, and a failed launch std::runtime_error. Slots
/// and scales are checked on the device, so that the host never waits: `refusal`, in device memory,
/// becomes 0, or else Refusal bits, and then nothing is written.
void reshape_and_cache_flash(const ops::Array& key, const ops::Array& value,
                             const ops::MutableArray& key_cache,
                             const ops::MutableArray& value_cache, const ops::Array& slot_mapping,
                             std::string_view kv_cache_dtype, const ops::Array& k_scale,
                             const ops::Array& v_scale, std::int32_t* refusal,
                             cudaStream_t stream = nullptr);

}  // namespace tightkv::cuda
