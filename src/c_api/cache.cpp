#include "c_api/arguments.h"
#include "c_api/guard.h"
#include "c_api/handles.h"
#include "c_api/options.h"
#include "common/scratch.h"

using namespace tightkv;
using namespace tightkv::detail;

tkv_status tkv_cache_create(const tkv_cache_options* options, tkv_cache** cache) {
  return guard([&] {
    tkv_cache*& result = required("cache", cache);
    result = new tkv_cache{Cache(cache_options_of(options))};
  });
}

void tkv_cache_destroy(tkv_cache* cache) { delete cache; }

tkv_status tkv_cache_stats(const tkv_cache* cache, tkv_stats* stats) {
  return guard([&] {
    const std::size_t size = sized("stats", stats).size;
    const Stats now = required("cache", cache).cache.stats();
    *stats = {size, now.bytes, now.reserved_bytes, now.sequences};
  });
}

tkv_status tkv_cache_attend(const tkv_cache* cache, int32_t layer, tkv_sequence* const* sequences,
                            const int64_t* lengths, size_t count, const tkv_tensor* q,
                            const tkv_tensor* k, const tkv_tensor* v, const tkv_tensor* out,
                            const tkv_attend_options* options) {
  return guard([&] {
    const auto handles = span_of("sequences", sequences, count);
    Scratch scratch;
    const std::span<Sequence*> batch = scratch.span<Sequence*>(count);
    for (std::size_t i = 0; i < count; ++i) {
      batch[i] = handles[i] == nullptr ? nullptr : &handles[i]->sequence;
    }
    required("cache", cache)
        .cache.attend(layer, batch, input_of("q", q), input_of("k", k), input_of("v", v),
                      span_of("lengths", lengths, count), output_of("out", out),
                      attend_options_of(options));
  });
}
