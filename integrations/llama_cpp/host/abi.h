// All that the plugin assumes about ggml's structs and enums. `Host` checks it against the
// running ggml, and layout_check.cpp against the headers of several releases.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tightkv::llama::ggml {

// Each of these starts with, or nearly with, a table of functions whose length depends on the
// release, so they are reached as arrays of pointer-sized words.
struct Backend;
struct Buffer;
struct BufferType;
struct Device;
struct Registry;

struct Context;
struct Graph;

enum Status : int { kAllocFailed = -2, kFailed = -1, kSuccess = 0 };  // NOLINT(*-enum-size)

inline constexpr int kFloat32 = 0;
inline constexpr int kFloat16 = 1;
inline constexpr int kQ8_0 = 8;  // NOLINT(*-identifier-naming)
inline constexpr int kInt32 = 26;
inline constexpr int kInt64 = 27;
inline constexpr int kCpuDevice = 0;
inline constexpr int kGpuDevice = 1;
inline constexpr int kIntegratedGpuDevice = 2;  // From API version 2 on.
inline constexpr int kAllThreads = -1;
inline constexpr int kHoldsWeights = 1;  // What a buffer is used for.
inline constexpr int kHoldsResults = 2;
inline constexpr int kIsOutput = 2;         // In a node's flags.
inline constexpr int kMustBeComputed = 16;  // In a node's flags, in releases that skip the others.

struct Tensor {
  int type;
  Buffer* buffer;
  std::array<std::int64_t, 4> ne;  // Sizes, innermost first.
  std::array<std::size_t, 4> nb;   // Strides, in bytes.
  int op;                          // The numbers change from release to release.
  std::array<std::int32_t, 16> op_params;
  std::int32_t flags;
  std::array<Tensor*, 10> src;
  Tensor* view_src;  // Never itself a view.
  std::size_t view_offs;
  void* data;
  std::array<char, 64> name;
  void* extra;  // For the owner of the buffer.
  std::array<char, 8> padding;
};

/// The `op_params` of CUSTOM.
struct CustomParams {
  void (*run)(Tensor* node, int thread, int threads, void* argument);
  int tasks;
  void* argument;
};

/// The `op_params` of FLASH_ATTN_EXT. The last two do not change the result.
struct AttentionParams {
  float scale;
  float max_bias;
  float softcap;
  std::int32_t precision;
  std::int32_t most_seen;
};

/// The `op_params` of SOFT_MAX.
struct SoftMaxParams {
  float scale;
  float max_bias;
};

/// The first `op_params` of ROPE.
struct RopeParams {
  std::array<std::int32_t, 5> modes;
  float base;
  float scale;
  float extrapolation;
  float stretch;
};

/// The `op_params` of SCALE.
struct ScaleParams {
  float scale;
  float bias;
};

struct TypeTraits {
  const char* name;
  std::int64_t block_numbers;
  std::int64_t interleaved;
  std::size_t block_bytes;
  bool is_quantized;
  void (*to_floats)(const void*, float*, std::int64_t);
  void (*from_floats)(const float*, void*, std::int64_t);
};

enum SoftMaxSource : std::uint8_t { kLogits, kLogitMask, kLogitSinks };
enum AttentionSource : std::uint8_t { kQ, kK, kV, kMask, kSinks, kCellLists, kAttentionSources };
enum SetRowsSource : std::uint8_t { kNewRows, kRowIndices };
enum RopeSource : std::uint8_t { kUnturned, kPositions, kFrequencyFactors };

struct InitParams {
  std::size_t mem_size;
  void* mem_buffer;
  bool no_alloc;
};

struct RegistryOfNothing {
  int api_version;
  const char* (*name)(Registry*);
  std::size_t (*device_count)(Registry*);
  Device* (*device)(Registry*, std::size_t);
  void* (*proc_address)(Registry*, const char*);
  void* context;
};

/// Where a member is, in words from the start of its struct, and its type.
template <class Owner, class Member>
struct Slot {
  int word;

  Member& operator()(Owner* owner) const { return reinterpret_cast<Member*>(owner)[word]; }
};

inline constexpr Slot<Device, Backend* (*)(Device*, const char*)> kInitBackend{5};
inline constexpr Slot<Device, BufferType* (*)(Device*)> kGetBufferType{6};
inline constexpr Slot<Device, BufferType* (*)(Device*)> kGetHostBufferType{7};
inline constexpr Slot<Device, Buffer* (*)(Device*, void*, std::size_t, std::size_t)>
    kBufferFromMemory{8};
inline constexpr Slot<Device, bool (*)(Device*, const Tensor*)> kSupportsOp{9};
inline constexpr Slot<Device, bool (*)(Device*, BufferType*)> kSupportsBufferType{10};
inline constexpr Slot<Device, Registry*> kRegistryOfDevice{15};

inline constexpr Slot<BufferType, const char* (*)(BufferType*)> kBufferTypeName{0};
inline constexpr Slot<BufferType, Buffer* (*)(BufferType*, std::size_t)> kAllocBuffer{1};
inline constexpr int kMostBufferTypeWords = 10;

inline constexpr Slot<Buffer, void (*)(Buffer*)> kFreeBuffer{0};
inline constexpr Slot<Buffer, void* (*)(Buffer*)> kGetBase{1};
inline constexpr Slot<Buffer, Status (*)(Buffer*, Tensor*)> kInitTensor{2};
inline constexpr Slot<Buffer, void (*)(Buffer*, Tensor*, std::uint8_t, std::size_t, std::size_t)>
    kMemsetTensor{3};
inline constexpr Slot<Buffer, void (*)(Buffer*, Tensor*, const void*, std::size_t, std::size_t)>
    kSetTensor{4};
inline constexpr Slot<Buffer, void (*)(Buffer*, const Tensor*, void*, std::size_t, std::size_t)>
    kGetTensor{5};

/// These take a size, a count of copies, and their strides in the tensor and in the data. They are
/// there if a layout's `copy_tensor` comes after them.
inline constexpr Slot<Buffer, void (*)(Buffer*, Tensor*, const void*, std::size_t, std::size_t,
                                       std::size_t, std::size_t, std::size_t)>
    kSetStrided{6};
inline constexpr Slot<Buffer, void (*)(Buffer*, const Tensor*, void*, std::size_t, std::size_t,
                                       std::size_t, std::size_t, std::size_t)>
    kGetStrided{7};

/// A back end's own ways to read, write and copy tensors start here, and end so many words before
/// `graph_compute`. They would pass a buffer's functions by.
inline constexpr int kFirstAsyncWord = 3;
inline constexpr int kWordsAfterAsync = 5;

/// The members that move.
struct Layout {
  int api_version;
  Slot<BufferType, bool (*)(BufferType*)> is_host;  // The last function; two words follow.
  Slot<Buffer, bool (*)(Buffer*, const Tensor*, Tensor*)> copy_tensor;
  Slot<Buffer, void (*)(Buffer*, std::uint8_t)> clear;  // `reset` follows.
  Slot<Buffer, BufferType*> buffer_type;                // Follows the functions.
  Slot<Backend, Status (*)(Backend*, Graph*)> graph_compute;
  Slot<Backend, Device*> device;  // Follows the functions.
};

/// Those of one API version go from the shortest structs to the longest.
inline constexpr auto kLayouts = std::to_array<Layout>({
    {1, {5}, {6}, {7}, {9}, {11}, {14}},
    {2, {5}, {6}, {7}, {9}, {11}, {15}},
    {2, {5}, {8}, {9}, {11}, {13}, {17}},
    {3, {7}, {8}, {9}, {14}, {13}, {17}},
});

template <class Params>
Params params_of(const Tensor& node) {
  Params params;
  std::memcpy(&params, node.op_params.data(), sizeof(params));
  return params;
}

inline Tensor& root_of(Tensor& tensor) {
  return tensor.view_src != nullptr ? *tensor.view_src : tensor;
}

inline const Tensor& root_of(const Tensor& tensor) {
  return tensor.view_src != nullptr ? *tensor.view_src : tensor;
}

}  // namespace tightkv::llama::ggml
