// Compiles only if abi.h agrees with the ggml whose headers are on the include path.
#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "host/abi.h"

namespace tightkv::llama::ggml {
namespace {

#define WORD(type, member) static_cast<int>(offsetof(type, member) / sizeof(void*))
#define SAME_MEMBER(ours, our_member, theirs, their_member)                     \
  static_assert(offsetof(ours, our_member) == offsetof(theirs, their_member) && \
                sizeof(ours::our_member) == sizeof(theirs::their_member))
#define SAME_IN_TENSOR(member) SAME_MEMBER(Tensor, member, ggml_tensor, member)

static_assert(sizeof(Tensor) == sizeof(ggml_tensor));
SAME_IN_TENSOR(type);
SAME_IN_TENSOR(ne);
SAME_IN_TENSOR(nb);
SAME_IN_TENSOR(op);
SAME_IN_TENSOR(op_params);
SAME_IN_TENSOR(src);
SAME_IN_TENSOR(view_offs);
SAME_IN_TENSOR(data);
SAME_IN_TENSOR(name);
SAME_IN_TENSOR(extra);
static_assert(offsetof(Tensor, buffer) == offsetof(ggml_tensor, buffer));
static_assert(offsetof(Tensor, view_src) == offsetof(ggml_tensor, view_src));

SAME_MEMBER(CustomParams, run, ggml_custom_op_params, fun);
SAME_MEMBER(CustomParams, tasks, ggml_custom_op_params, n_tasks);
SAME_MEMBER(CustomParams, argument, ggml_custom_op_params, userdata);

static_assert(sizeof(TypeTraits) == sizeof(ggml_type_traits));
SAME_MEMBER(TypeTraits, block_numbers, ggml_type_traits, blck_size);
SAME_MEMBER(TypeTraits, block_bytes, ggml_type_traits, type_size);
SAME_MEMBER(TypeTraits, to_floats, ggml_type_traits, to_float);
SAME_MEMBER(TypeTraits, from_floats, ggml_type_traits, from_float_ref);

static_assert(sizeof(InitParams) == sizeof(ggml_init_params));
SAME_MEMBER(InitParams, mem_size, ggml_init_params, mem_size);
SAME_MEMBER(InitParams, no_alloc, ggml_init_params, no_alloc);

static_assert(sizeof(RegistryOfNothing) == sizeof(ggml_backend_reg));
static_assert(WORD(RegistryOfNothing, name) == WORD(ggml_backend_reg, iface.get_name));
static_assert(WORD(RegistryOfNothing, device_count) ==
              WORD(ggml_backend_reg, iface.get_device_count));

static_assert(int{kAllocFailed} == GGML_STATUS_ALLOC_FAILED && int{kFailed} == GGML_STATUS_FAILED &&
              int{kSuccess} == GGML_STATUS_SUCCESS);
static_assert(kFloat32 == GGML_TYPE_F32 && kFloat16 == GGML_TYPE_F16 && kInt32 == GGML_TYPE_I32 &&
              kInt64 == GGML_TYPE_I64 && kQ8_0 == GGML_TYPE_Q8_0);
static_assert(kCpuDevice == GGML_BACKEND_DEVICE_TYPE_CPU &&
              kGpuDevice == GGML_BACKEND_DEVICE_TYPE_GPU);
#if GGML_BACKEND_API_VERSION >= 2
static_assert(kIntegratedGpuDevice == GGML_BACKEND_DEVICE_TYPE_IGPU);
#endif
static_assert(kHoldsWeights == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
              kHoldsResults == GGML_BACKEND_BUFFER_USAGE_COMPUTE &&
              kIsOutput == GGML_TENSOR_FLAG_OUTPUT);
static_assert(kAllThreads == GGML_N_TASKS_MAX);

static_assert(kInitBackend.word == WORD(ggml_backend_device, iface.init_backend));
static_assert(kGetBufferType.word == WORD(ggml_backend_device, iface.get_buffer_type));
static_assert(kGetHostBufferType.word == WORD(ggml_backend_device, iface.get_host_buffer_type));
static_assert(kBufferFromMemory.word == WORD(ggml_backend_device, iface.buffer_from_host_ptr));
static_assert(kSupportsOp.word == WORD(ggml_backend_device, iface.supports_op));
static_assert(kSupportsBufferType.word == WORD(ggml_backend_device, iface.supports_buft));
static_assert(kRegistryOfDevice.word == WORD(ggml_backend_device, reg));
static_assert(kBufferTypeName.word == WORD(ggml_backend_buffer_type, iface.get_name));
static_assert(kAllocBuffer.word == WORD(ggml_backend_buffer_type, iface.alloc_buffer));
static_assert(kMostBufferTypeWords * sizeof(void*) >= sizeof(ggml_backend_buffer_type));
static_assert(kFreeBuffer.word == WORD(ggml_backend_buffer, iface.free_buffer));
static_assert(kGetBase.word == WORD(ggml_backend_buffer, iface.get_base));
static_assert(kInitTensor.word == WORD(ggml_backend_buffer, iface.init_tensor));
static_assert(kMemsetTensor.word == WORD(ggml_backend_buffer, iface.memset_tensor));
static_assert(kSetTensor.word == WORD(ggml_backend_buffer, iface.set_tensor));
static_assert(kGetTensor.word == WORD(ggml_backend_buffer, iface.get_tensor));

/// The one that `Host` would choose.
constexpr Layout kLayout =
    *std::find_if(kLayouts.begin(), kLayouts.end(), [](const Layout& layout) {
      return layout.api_version == GGML_BACKEND_API_VERSION &&
             layout.buffer_type.word == WORD(ggml_backend_buffer, buft) &&
             layout.device.word == WORD(ggml_backend, device);
    });

static_assert(kLayout.is_host.word == WORD(ggml_backend_buffer_type, iface.is_host));
static_assert((kLayout.is_host.word + 3) * sizeof(void*) == sizeof(ggml_backend_buffer_type));
static_assert(kLayout.copy_tensor.word == WORD(ggml_backend_buffer, iface.cpy_tensor));
static_assert(kLayout.clear.word == WORD(ggml_backend_buffer, iface.clear));
static_assert(kLayout.clear.word + 1 == WORD(ggml_backend_buffer, iface.reset));
static_assert([](auto* iface) {
  using Iface = std::remove_pointer_t<decltype(iface)>;
  if constexpr (kLayout.copy_tensor.word > kGetStrided.word && sizeof(Iface) != 0) {
    return kSetStrided.word == WORD(Iface, set_tensor_2d) &&
           kGetStrided.word == WORD(Iface, get_tensor_2d);
  }
  return true;
}(static_cast<ggml_backend_buffer_i*>(nullptr)));
static_assert(kLayout.graph_compute.word == WORD(ggml_backend, iface.graph_compute));
static_assert(kFirstAsyncWord == WORD(ggml_backend, iface.set_tensor_async));
static_assert(kLayout.graph_compute.word - kWordsAfterAsync ==
              WORD(ggml_backend, iface.synchronize));

}  // namespace
}  // namespace tightkv::llama::ggml
