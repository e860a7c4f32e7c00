#include "c_api/guard.h"
#include "ops/c_arguments.h"

using namespace tightkv;
using namespace tightkv::detail;

tkv_status tkv_update_cache(const tkv_array* value, const tkv_array* cache, int64_t start_pos,
                            const tkv_array* indices, const tkv_threads* threads) {
  return guard([&] {
    ops::update_cache(array_of("value", value), array_of("cache", cache), start_pos,
                      optional_array_of("indices", indices), threads_of(threads));
  });
}

tkv_status tkv_quantize_int8(const tkv_array* x, int32_t group, const tkv_array* codes,
                             const tkv_array* scales, const tkv_array* zero_points,
                             const tkv_threads* threads) {
  return guard([&] {
    ops::quantize_int8(array_of("x", x), group, array_of("codes", codes),
                       array_of("scales", scales), optional_array_of("zero_points", zero_points),
                       threads_of(threads));
  });
}

tkv_status tkv_dequantize_int8(const tkv_array* codes, int32_t group, const tkv_array* scales,
                               const tkv_array* zero_points, const tkv_array* out,
                               const tkv_threads* threads) {
  return guard([&] {
    ops::dequantize_int8(array_of("codes", codes), group, array_of("scales", scales),
                         optional_array_of("zero_points", zero_points), array_of("out", out),
                         threads_of(threads));
  });
}
