// Each operation once, to see that its arguments arrive in their places.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "c_api/status.h"
#include "tightkv/array.h"
#include "tightkv/c_ops.h"

namespace tightkv::test {
namespace {

template <class T, std::size_t kSize, std::size_t kRank>
tkv_array array(const std::array<T, kSize>& values, const std::int64_t (&shape)[kRank]) {
  const tkv_element element = std::is_same_v<T, float>          ? tkv_element{TKV_FLOAT32}
                              : std::is_same_v<T, std::uint8_t> ? TKV_UINT8_ELEMENT
                              : std::is_same_v<T, std::int8_t>  ? TKV_INT8_ELEMENT
                                                                : TKV_INT32_ELEMENT;
  const auto dense = ops::Array::contiguous(nullptr, {}, shape);
  tkv_array result{values.data(), element, kRank, {}, {}};
  std::copy_n(dense.shape.begin(), kRank, result.shape);
  std::copy_n(dense.strides.begin(), kRank, result.strides);
  return result;
}

TEST(COps, WritesCopiesAndAttendsOverFp8Pools) {
  const std::array<float, 2> keys{1, 2}, values{8, 16};
  const std::array<float, 1> half{0.5F}, four{4};
  std::array<std::uint8_t, 3> key_pool{}, value_pool{};
  const std::array<std::int32_t, 2> slots{2, 0}, pair{2, 1}, starts{0, 1}, pages{1, 0};
  const tkv_array k = array(keys, {2, 1, 1}), v = array(values, {2, 1, 1});
  const tkv_array k_scale = array(half, {1}), v_scale = array(four, {1});
  const tkv_array key_cache = array(key_pool, {3, 1, 1, 1});
  const tkv_array value_cache = array(value_pool, {3, 1, 1, 1});
  const tkv_array slot_mapping = array(slots, {2}), mapping = array(pair, {1, 2});
  const tkv_threads threads = TKV_THREADS_INIT;
  const auto write = [&](const char* dtype) {
    return tkv_reshape_and_cache_flash(&k, &v, &key_cache, &value_cache, &slot_mapping, dtype,
                                       &k_scale, &v_scale, &threads);
  };
  EXPECT_TRUE(fails(write(nullptr), "kv_cache_dtype is a null pointer"));
  ASSERT_TRUE(ok(write("fp8")));
  ASSERT_TRUE(ok(tkv_copy_blocks(&key_cache, &value_cache, 1, &mapping, nullptr)));
  EXPECT_EQ(key_pool, (std::array<std::uint8_t, 3>{0x48, 0x40, 0x40}));

  const std::array<std::int32_t, 1> length{2};
  std::array<float, 1> result{}, log_sum{};
  const tkv_array q = array(four, {1, 1, 1}), out = array(result, {1, 1, 1});
  const tkv_array cu_seqlens = array(starts, {2}), seqused = array(length, {1});
  const tkv_array table = array(pages, {1, 2}), lse = array(log_sum, {1, 1});
  tkv_paged_attention_options options = TKV_PAGED_ATTENTION_OPTIONS_INIT;
  options.kv_cache_dtype = "fp8";
  options.k_scale = &k_scale;
  options.v_scale = &v_scale;
  options.scale = 0.25F;
  options.lse = &lse;
  ASSERT_TRUE(ok(tkv_paged_attention(&q, &key_cache, &value_cache, &cu_seqlens, &seqused, &table,
                                     &out, &options, nullptr)));
  const double sum = std::exp(1.0) + std::exp(2.0);
  EXPECT_NEAR(result[0], (8 * std::exp(1.0) + 16 * std::exp(2.0)) / sum, 1e-5);
  EXPECT_NEAR(log_sum[0], std::log(sum), 1e-5);
}

TEST(COps, MergesTwoStates) {
  const std::array<float, 1> a{4}, b{8}, a_lse{std::log(3.0F)}, b_lse{0};
  std::array<float, 1> merged{}, merged_lse{};
  const tkv_array out = array(merged, {1, 1, 1}), lse = array(merged_lse, {1, 1});
  const tkv_array prefix = array(a, {1, 1, 1}), prefix_lse = array(a_lse, {1, 1});
  const tkv_array suffix = array(b, {1, 1, 1}), suffix_lse = array(b_lse, {1, 1});
  ASSERT_TRUE(ok(tkv_merge_attn_states(&out, &lse, &prefix, &prefix_lse, &suffix, &suffix_lse,
                                       TKV_DEFAULT, nullptr, nullptr)));
  EXPECT_FLOAT_EQ(merged[0], 5);
  EXPECT_FLOAT_EQ(merged_lse[0], std::log(4.0F));
}

TEST(COps, QuantizesUpdatesAndDequantizes) {
  const std::array<float, 3> row{-55, 0.6F, 200};
  std::array<std::int8_t, 3> rounded{};
  std::array<std::int8_t, 1> zero{};
  std::array<float, 1> step{};
  std::array<float, 3> restored{};
  std::array<float, 6> rows{};
  const tkv_array x = array(row, {1, 1, 1, 3}), codes = array(rounded, {1, 1, 1, 3});
  const tkv_array scales = array(step, {1, 1, 1, 1}), zero_points = array(zero, {1, 1, 1, 1});
  const tkv_array out = array(restored, {1, 1, 1, 3});
  tkv_array cache = array(rows, {1, 2, 1, 3});
  ASSERT_TRUE(ok(tkv_quantize_int8(&x, 3, &codes, &scales, &zero_points, nullptr)));
  EXPECT_EQ(rounded, (std::array<std::int8_t, 3>{-128, -72, 127}));
  ASSERT_TRUE(ok(tkv_dequantize_int8(&codes, 3, &scales, &zero_points, &out, nullptr)));
  ASSERT_TRUE(ok(tkv_update_cache(&out, &cache, 1, nullptr, nullptr)));
  EXPECT_EQ(rows, (std::array<float, 6>{0, 0, 0, -55, 1, 200}));
  cache.element = 9;
  EXPECT_TRUE(fails(tkv_update_cache(&out, &cache, 1, nullptr, nullptr), "has the element 9"));
}

}  // namespace
}  // namespace tightkv::test
