#include "vllm/pools.h"

#include "common/errors.h"
#include "common/limits.h"

namespace tightkv::detail {
namespace {

void check_pool(std::string_view name, const Array& pool, const Shape& shape,
                std::optional<Element> float8) {
  check_array(name, pool, shape);
  check_row_length(name, pool);
  if (pool.shape[1] == 0 || pool.shape[2] == 0 || pool.shape[2] > kMaxHeads) {
    refuse(name, " is ", describe(pool), "; pass pages of at least one token, with 1 to ",
           kMaxHeads, " heads");
  }
  if (pool.shape[3] > 1 && pool.strides[3] != 1 && pool.shape[0] != 0) {
    refuse(name, " is ", describe(pool), "; pass a pool whose last stride is 1");
  }
  if (float8 && pool.element != Element::kUInt8 && pool.element != *float8) {
    refuse(name, " has dtype ", name_of(pool.element), ", but kv_cache_dtype asks for ",
           name_of(*float8), "; pass a pool of that type or of uint8");
  }
  if (!float8 && !is_float(pool.element)) {
    refuse(name, " has dtype ", name_of(pool.element), R"(, but kv_cache_dtype is "auto"; )",
           "pass a pool of float32, float16 or bfloat16, or name its FP8 type");
  }
}

}  // namespace

void check_pools(const Array& key_cache, const Array& value_cache, std::optional<Element> float8) {
  Shape shape = any_pool();
  check_pool("key_cache", key_cache, shape, float8);
  std::copy_n(key_cache.shape.begin(), 3, shape.sizes.begin());
  check_pool("value_cache", value_cache, shape, float8);
}

void check_scales_layout(std::string_view name, const Array& scales, std::int64_t heads) {
  check_array(name, scales, scales.rank == 0 ? Shape(scales, "[]") : Shape({kAnySize}, "[heads]"));
  check_element(name, scales, Element::kFloat32);
  if (count_of(scales) != 1 && count_of(scales) != heads) {
    refuse(name, " has ", count_of(scales), " values; pass 1, or one for each of the ", heads,
           " heads");
  }
}

void check_scale_values(std::string_view name, const Array& scales) {
  for (std::int64_t i = 0; i < count_of(scales); ++i) check_scale(name, scale_of(scales, i));
}

}  // namespace tightkv::detail
