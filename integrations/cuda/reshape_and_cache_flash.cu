#include <algorithm>
#include <stdexcept>

#include "plan.h"
#include "tightkv/cuda.h"

namespace tightkv::cuda {
namespace {

constexpr int kThreads = 256;
constexpr std::int64_t kMostBlocks = 1 << 16;

/// Runs as one block.
__global__ void check_kernel(const detail::DeviceWrite write, std::int32_t* refusal) {
  const bool bad_slot = __syncthreads_or(!write.slots_fit(threadIdx.x, blockDim.x));
  const bool bad_scale = __syncthreads_or(!write.scales_are_positive(threadIdx.x, blockDim.x));
  if (threadIdx.x == 0) {
    *refusal = (bad_slot ? kSlotOutOfRange : 0) | (bad_scale ? kScaleNotPositive : 0);
  }
}

__global__ void write_kernel(const detail::DeviceWrite write, const std::int32_t* refusal) {
  if (*refusal != 0) return;
  for (std::int64_t token = blockIdx.x; token < write.slots.shape[0]; token += gridDim.x) {
    write.write_token(token, threadIdx.x, blockDim.x);
  }
}

/// Unlike <<<>>> and cudaGetLastError, this neither reports nor clears an earlier error of the
/// caller's.
template <class Kernel>
void launch(Kernel* kernel, std::int64_t blocks, detail::DeviceWrite write, std::int32_t* refusal,
            cudaStream_t stream) {
  void* arguments[] = {&write, &refusal};
  const cudaError_t error =
      cudaLaunchKernel(kernel, static_cast<unsigned>(blocks), kThreads, arguments, 0, stream);
  if (error == cudaSuccess) return;
  throw std::runtime_error(detail::message("CUDA could not launch reshape_and_cache_flash: ",
                                           cudaGetErrorString(error)));
}

}  // namespace

void reshape_and_cache_flash(const ops::Array& key, const ops::Array& value,
                             const ops::MutableArray& key_cache,
                             const ops::MutableArray& value_cache, const ops::Array& slot_mapping,
                             std::string_view kv_cache_dtype, const ops::Array& k_scale,
                             const ops::Array& v_scale, std::int32_t* refusal,
                             cudaStream_t stream) {
  if (refusal == nullptr) detail::refuse("refusal is a null pointer; pass an int32 on the device");
  const detail::DeviceWrite write = detail::plan_device_write(
      {key, key_cache, k_scale}, {value, value_cache, v_scale}, slot_mapping, kv_cache_dtype);
  launch(check_kernel, 1, write, refusal, stream);
  launch(write_kernel, std::clamp<std::int64_t>(slot_mapping.shape[0], 1, kMostBlocks), write,
         refusal, stream);
}

}  // namespace tightkv::cuda
