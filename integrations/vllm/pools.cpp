#include "vllm/pools.h"

#include "common/errors.h"
#include "common/limits.h"
#include "vllm/kv_cache_dtype.h"

namespace tightkv::detail {
namespace {

void check_pool(std::string_view name, const Array& pool, const Shape& shape,
                std::optional<Element> named) {
  check_array(name, pool, shape);
  check_row_length(name, pool);
  if (pool.shape[1] == 0 || pool.shape[2] == 0 || pool.shape[2] > kMaxHeads) {
    refuse(name, " is ", describe(pool), "; pass pages of at least one token, with 1 to ",
           kMaxHeads, " heads");
  }
  if (pool.shape[3] > 1 && pool.strides[3] != 1 && pool.shape[0] != 0) {
    refuse(name, " is ", describe(pool), "; pass a pool whose last stride is 1");
  }
  const bool takes_bytes = named && !is_float(*named);
  if (named && pool.element != *named && !(takes_bytes && pool.element == Element::kUInt8)) {
    refuse(name, " has dtype ", name_of(pool.element), ", but kv_cache_dtype asks for ",
           name_of(*named), "; pass a pool of that type", takes_bytes ? " or of uint8" : "");
  }
  if (!named && !is_float(pool.element)) {
    refuse(name, " has dtype ", name_of(pool.element), R"(, but kv_cache_dtype is "auto"; )",
           "pass a pool of float32, float16 or bfloat16, or name its FP8 type");
  }
}

}  // namespace

void check_pools(const Array& key_cache, const Array& value_cache,
                 std::string_view kv_cache_dtype) {
  const std::optional<Element> named = parse_kv_cache_dtype(kv_cache_dtype);
  Shape shape = any_pool();
  check_pool("key_cache", key_cache, shape, named);
  std::copy_n(key_cache.shape.begin(), 3, shape.sizes.begin());
  check_pool("value_cache", value_cache, shape, named);
}

void check_scales_layout(std::string_view name, const Array& scales, std::int64_t heads,
                         std::int64_t sequences) {
  check_array(name, scales,
              scales.rank == 0 || scales.rank == 2 ? Shape(scales, "[sequences, heads]")
                                                   : Shape({kAnySize}, "[heads]"));
  check_element(name, scales, Element::kFloat32);
  const bool repeats_a_row =
      scales.shape[0] == 1 || (scales.shape[0] > 1 && scales.strides[0] == 0);
  if (scales.rank == 2 && !repeats_a_row && scales.shape[0] != sequences) {
    refuse(name, " has ", scales.shape[0], " rows; pass one",
           sequences == 1 ? "" : message(", or one for each of the ", sequences, " sequences"));
  }
  const std::int64_t count = scales.rank == 2 ? scales.shape[1] : count_of(scales);
  if (count != 1 && count != heads) {
    refuse(name, " has ", count, " values; pass 1, or one for each of the ", heads, " heads");
  }
}

void check_scale_values(std::string_view name, const Array& scales) {
  for (std::int64_t i = 0; i < count_of(scales); ++i) check_scale(name, scale_of(scales, i));
}

}  // namespace tightkv::detail
