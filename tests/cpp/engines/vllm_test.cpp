// What Python cannot reach: the operator object, the CUDA kernel's body, and Arm's kernels.
#include <gtest/gtest.h>

#include "../../../integrations/cuda/plan.h"
#include "engines/paged_write_case.h"
#include "engines/refusal.h"
#include "reference.h"

namespace tightkv::test {
namespace {

using ops::Element;

/// The value of an FP8 code, from the type's definition.
double decode(const detail::Float8& type, int code) {
  const int exponent = (code & 0x7f) >> type.mantissa_bits;
  const double fraction = std::ldexp(code % (1 << type.mantissa_bits), -type.mantissa_bits);
  const double magnitude = exponent == 0 ? std::ldexp(fraction, 1 - type.bias)
                                         : std::ldexp(1 + fraction, exponent - type.bias);
  return code >= 0x80 ? -magnitude : magnitude;
}

detail::DeviceWrite plan(PagedWriteCase& c) {
  const auto a = c.arrays();
  return detail::plan_device_write({a.key, a.key_cache, a.k_scale},
                                   {a.value, a.value_cache, a.v_scale}, a.slot_mapping,
                                   c.kv_cache_dtype);
}

TEST(Float8, RoundsToNearestAndTiesToEven) {
  for (const detail::Float8& type : {detail::kE4M3, detail::kE5M2}) {
    int code = 0;
    for (; decode(type, code) < type.largest; ++code) {
      const auto tie = static_cast<float>((decode(type, code) + decode(type, code + 1)) / 2);
      EXPECT_EQ(type.encode(std::nextafter(tie, 0.0F)), code);
      EXPECT_EQ(type.encode(tie), code + code % 2);
      EXPECT_EQ(type.encode(-std::nextafter(tie, INFINITY)), 0x80 + code + 1);
    }
    EXPECT_EQ(type.encode(INFINITY), code);
    EXPECT_EQ(type.encode(NAN), 0x7f);
  }
}

TEST(CudaThreadBody, WritesTheSameBytesAsTheCpuKernels) {
  constexpr int kThreads = 32;
  for (PagedWriteCase& c : paged_write_cases()) {
    const std::vector<std::uint8_t> expected = c.pools_written_by_cpu();
    ASSERT_NE(c.pools, expected);
    const detail::DeviceWrite write = plan(c);
    for (int thread = 0; thread < kThreads; ++thread) {
      EXPECT_TRUE(write.slots_fit(thread, kThreads) && write.scales_are_positive(thread, kThreads));
      for (int token = 0; token < std::ssize(c.slots); ++token) {
        write.write_token(token, thread, kThreads);
      }
    }
    EXPECT_EQ(c.pools, expected) << c.kv_cache_dtype << " " << static_cast<int>(c.element);
  }
}

TEST(CudaThreadBody, FindsABadSlotOrScale) {
  PagedWriteCase c(Element::kFloat16, "fp8", false);
  c.slots[7] = PagedWriteCase::kPages * PagedWriteCase::kPageSize;
  c.scales[3] = NAN;
  const detail::DeviceWrite write = plan(c);
  EXPECT_TRUE(write.slots_fit(0, 2));
  EXPECT_FALSE(write.slots_fit(1, 2));
  EXPECT_FALSE(write.scales_are_positive(0, 2));
  EXPECT_TRUE(write.scales_are_positive(1, 2));
}

TEST(InfiniOpsOperator, IsMadeOnceAndCalledOnOtherMemory) {
  PagedWriteCase first(Element::kBFloat16, "auto", true);
  auto a = first.arrays();
  const ops::ReshapeAndCacheFlash write(a.key, a.value, a.slot_mapping, a.k_scale, a.v_scale,
                                        "auto", a.key_cache, a.value_cache);
  const auto call = [&](std::string_view dtype) {
    write(a.key, a.value, a.slot_mapping, a.k_scale, a.v_scale, dtype, a.key_cache, a.value_cache);
  };
  PagedWriteCase c = first;
  a = c.arrays();
  for (const std::int64_t slot : {1, 2}) {
    c.slots[0] = slot;
    const std::vector<std::uint8_t> expected = c.pools_written_by_cpu();
    call("auto");
    EXPECT_EQ(c.pools, expected);
  }

  const std::vector<std::uint8_t> before = c.pools;
  c.slots[0] = 3;
  c.slots[7] = 20;
  EXPECT_TRUE(refuses([&] { call("auto"); }, "slot_mapping[7] is 20"));
  EXPECT_TRUE(refuses([&] { call("fp8"); }, "the operator was made for \"auto\""));
  a.value.data = nullptr;
  EXPECT_TRUE(refuses([&] { call("auto"); }, "value is a null pointer"));
  a.key.strides[0] /= 2;
  EXPECT_TRUE(refuses([&] { call("auto"); }, "make one for each layout"));
  EXPECT_EQ(c.pools, before);
}

TEST(InfiniOpsOperator, IsValidatedWhenItIsMade) {
  PagedWriteCase c(Element::kFloat32, "auto", false);
  auto a = c.arrays();
  const auto make = [&] {
    return ops::ReshapeAndCacheFlash(a.key, a.value, a.slot_mapping, a.k_scale, a.v_scale, "auto",
                                     a.key_cache, a.value_cache);
  };
  a.v_scale.shape[0] = 2;
  EXPECT_TRUE(refuses(make, "v_scale has 2 values"));
  a.key.rank = 9;
  EXPECT_TRUE(refuses(make, "key has 9 axes"));
  a.key_cache.shape[0] = std::int64_t{1} << 62;
  EXPECT_TRUE(refuses(make, "no memory can hold"));
}

TEST(PagedAttention, MatchesTheReferenceInEveryPoolType) {
  struct Case {
    std::string_view kv_cache_dtype;
    Element element;
    double error;  // Of the type's rounding.
  };
  constexpr std::int64_t kTokens = 75, kHeads = 2, kDim = 43, kPage = 25;
  const LayerOptions layer{.kv_heads = kHeads, .head_dim = kDim};
  Step step(0, kTokens, layer, 3);
  const std::vector<double> expected =
      expected_output(Cache({.layers = {layer}}).sequence(), layer, step);
  const auto view = [](Array& array) {
    return ops::MutableArray::contiguous(array.data.data(), Element::kFloat32,
                                         {array.tokens, array.heads, array.dim});
  };
  const std::vector<std::int32_t> table{2, 0, 1}, starts{0, kTokens};
  std::vector<std::int32_t> slots;
  slots.reserve(kTokens);
  for (int t = 0; t < kTokens; ++t) slots.push_back(table[t / kPage] * kPage + t % kPage);
  const float scale = 0.05F;
  const ops::Array scales{&scale};

  for (const Case& c :
       {Case{"auto", Element::kFloat32, 1e-5}, Case{"auto", Element::kBFloat16, 5e-3},
        Case{"fp8", Element::kUInt8, 0.05}, Case{"fp8_e5m2", Element::kUInt8, 0.1}}) {
    std::vector<std::byte> keys(kTokens * kHeads * kDim * detail::size_of(c.element));
    std::vector<std::byte> values(keys.size());
    const auto pool = [&](std::vector<std::byte>& bytes) {
      return ops::MutableArray::contiguous(bytes.data(), c.element, {3, kPage, kHeads, kDim});
    };
    ops::reshape_and_cache_flash(view(step.k), view(step.v), pool(keys), pool(values),
                                 ops::Array::contiguous(slots.data(), Element::kInt32, {kTokens}),
                                 c.kv_cache_dtype, scales, scales);
    ops::paged_attention(view(step.q), pool(keys), pool(values),
                         ops::Array::contiguous(starts.data(), Element::kInt32, {2}),
                         ops::Array::contiguous(&starts[1], Element::kInt32, {1}),
                         ops::Array::contiguous(table.data(), Element::kInt32, {1, 3}),
                         view(step.out), {c.kv_cache_dtype, scales, scales});
    EXPECT_LT(relative_error(step.out.data, expected), c.error) << c.kv_cache_dtype;
  }
}

}  // namespace
}  // namespace tightkv::test
