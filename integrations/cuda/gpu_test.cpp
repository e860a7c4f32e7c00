// The CUDA kernel against the CPU's, byte for byte.
#include <gtest/gtest.h>

#include <memory>
#include <optional>

#include "engines/paged_write_case.h"
#include "tightkv/cuda.h"

namespace {
std::optional<cudaError_t> pretended_launch;
}

// The linker sends the library's launches here.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" cudaError_t __real_cudaLaunchKernel(const void*, dim3, dim3, void**, size_t,
                                               cudaStream_t);
extern "C" cudaError_t __wrap_cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block,
                                               void** arguments, size_t shared,
                                               cudaStream_t stream) {
  if (pretended_launch) return *pretended_launch;
  return __real_cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace tightkv::test {
namespace {

/// Memory that both the host and the device can use.
template <class T>
std::shared_ptr<T> managed_copy(const std::vector<T>& values) {
  void* memory = nullptr;
  if (cudaMallocManaged(&memory, values.size() * sizeof(T)) != cudaSuccess) throw std::bad_alloc();
  std::copy(values.begin(), values.end(), static_cast<T*>(memory));
  return {static_cast<T*>(memory), cudaFree};
}

/// Runs the case on the GPU, and returns its refusal.
std::int32_t run_on_gpu(PagedWriteCase& c) {
  const auto tokens = managed_copy(c.tokens);
  const auto pools = managed_copy(c.pools);
  const auto slots = managed_copy(c.slots);
  const auto scales = managed_copy(c.scales);
  const auto refusal = managed_copy(std::vector<std::int32_t>{-1});
  const auto a = c.arrays(tokens.get(), pools.get(), slots.get(), scales.get());
  cuda::reshape_and_cache_flash(a.key, a.value, a.key_cache, a.value_cache, a.slot_mapping,
                                c.kv_cache_dtype, a.k_scale, a.v_scale, refusal.get());
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  std::copy_n(pools.get(), c.pools.size(), c.pools.begin());
  return *refusal;
}

TEST(Launch, OnlyItsOwnResultCounts) {
  PagedWriteCase c(ops::Element::kFloat16, "fp8", false);
  const auto a = c.arrays(c.tokens.data(), c.pools.data(), c.slots.data(), c.scales.data());
  std::int32_t refusal = 0;
  const auto write = [&] {
    cuda::reshape_and_cache_flash(a.key, a.value, a.key_cache, a.value_cache, a.slot_mapping,
                                  c.kv_cache_dtype, a.k_scale, a.v_scale, &refusal);
  };
  EXPECT_NE(cudaSetDevice(-1), cudaSuccess);
  pretended_launch = cudaSuccess;
  EXPECT_NO_THROW(write());
  EXPECT_NE(cudaGetLastError(), cudaSuccess);
  pretended_launch = cudaErrorLaunchOutOfResources;
  EXPECT_THROW(write(), std::runtime_error);
  pretended_launch.reset();
}

class Gpu : public testing::Test {
  void SetUp() override {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
      GTEST_SKIP() << "there is no CUDA device, so the kernel was compiled but not run";
    }
  }
};

TEST_F(Gpu, WritesTheSameBytesAsTheCpu) {
  for (PagedWriteCase& c : paged_write_cases()) {
    const std::vector<std::uint8_t> expected = c.pools_written_by_cpu();
    EXPECT_EQ(run_on_gpu(c), 0);
    EXPECT_EQ(c.pools, expected) << c.kv_cache_dtype;
  }
}

TEST_F(Gpu, WritesNothingGivenABadSlotOrScale) {
  PagedWriteCase c(ops::Element::kFloat16, "fp8", false);
  const std::vector<std::uint8_t> before = c.pools;
  c.slots.back() = PagedWriteCase::kPages * PagedWriteCase::kPageSize;
  c.scales.back() = 0;
  EXPECT_EQ(run_on_gpu(c), cuda::kSlotOutOfRange | cuda::kScaleNotPositive);
  EXPECT_EQ(c.pools, before);
}

}  // namespace
}  // namespace tightkv::test
