#include "arrays/checks.h"
#include "common/errors.h"
#include "ops/rows.h"
#include "tightkv/ops.h"

namespace tightkv {

using namespace detail;

namespace {

void check_rows(const Array& value, const Array& cache, std::int64_t start_pos,
                const std::optional<Array>& indices) {
  const std::int64_t tokens = value.shape[1];
  const std::int64_t capacity = cache.shape[1];
  if (!indices) {
    if (start_pos < 0 || start_pos > capacity - tokens) {
      refuse("start_pos is ", start_pos, " for ", tokens, " tokens, but the cache has rows 0 to ",
             capacity - 1, "; pass a position at which they fit, or a longer cache");
    }
    return;
  }
  check_array("indices", *indices, {{value.shape[0], tokens}, "[batch, tokens]"});
  check_element("indices", *indices, kIndices);
  check_apart("indices", *indices, "cache", cache);
  for (std::int64_t batch = 0; batch < value.shape[0]; ++batch) {
    for (std::int64_t token = 0; token < tokens; ++token) {
      const std::int64_t row = index_at(*indices, batch, token);
      if (row < 0 || row >= capacity) {
        refuse("indices[", batch, ", ", token, "] is ", row, "; use a row of the cache, from 0 to ",
               capacity - 1);
      }
    }
  }
}

}  // namespace

void ops::update_cache(const Array& value, const MutableArray& cache, std::int64_t start_pos,
                       const std::optional<Array>& indices, const Threads& threads) {
  check_destination("cache", cache,
                    {{kAnySize, kAnySize, kAnySize, kAnySize}, "[batch, capacity, heads, dim]"});
  check_row_length("cache", cache);
  check_array(
      "value", value,
      {{cache.shape[0], kAnySize, cache.shape[2], cache.shape[3]}, "[batch, tokens, heads, dim]"});
  if (is_float(cache.element)) {
    check_element("value", value, kFloats);
  } else {
    check_element("value", value, cache.element);
  }
  check_apart("value", value, "cache", cache);
  check_rows(value, cache, start_pos, indices);
  const Executor executor = executor_of(threads);
  const Kernels& kernels = active_kernels();
  if (count_of(value) == 0) return;
  check_fits(kernels, "value", value, cache.element);

  // A row belongs to one stripe, which writes it in order, so the last of equal indices wins.
  const bool threaded = count_of(value) >= kElementsWorthThreads;
  const auto stripes = static_cast<std::int64_t>(threaded ? executor.stripes(value.shape[0]) : 1);
  executor.run_if(threaded, value.shape[0] * stripes, [&](std::int64_t task) {
    const std::int64_t batch = task / stripes;
    for (std::int64_t token = 0; token < value.shape[1]; ++token) {
      const std::int64_t row = indices ? index_at(*indices, batch, token) : start_pos + token;
      if (stripe_of(row, stripes) != task % stripes) continue;
      copy_values(kernels, part_of(value, batch, token), part_of(cache, batch, row));
    }
  });
}

}  // namespace tightkv
