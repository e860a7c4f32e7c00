#include "common/errors.h"
#include "ops/rows.h"
#include "tightkv/ops.h"
#include "vllm/pools.h"

namespace tightkv {

using namespace detail;

namespace {

void check_pool(std::string_view name, const MutableArray& pool, const Array& block_mapping) {
  check_destination(name, pool, any_pool());
  check_apart("block_mapping", block_mapping, name, pool);
  for (std::int64_t pair = 0; pair < block_mapping.shape[0]; ++pair) {
    for (const int end : {0, 1}) {
      const std::int64_t page = index_at(block_mapping, pair, end);
      if (page < 0 || page >= pool.shape[0]) {
        refuse("block_mapping[", pair, ", ", end, "] is ", page, ", but ", name, " has ",
               pool.shape[0], " pages; use 0 to ", pool.shape[0] - 1);
      }
    }
  }
}

}  // namespace

void ops::copy_blocks(std::span<const MutableArray> key_caches,
                      std::span<const MutableArray> value_caches, const Array& block_mapping,
                      const Threads& threads) {
  if (key_caches.size() != value_caches.size()) {
    refuse("there are ", key_caches.size(), " key_caches but ", value_caches.size(),
           " value_caches; pass one of each for every layer");
  }
  check_array("block_mapping", block_mapping, {{kAnySize, 2}, "[pairs, 2]"});
  check_element("block_mapping", block_mapping, kIndices);
  Scratch scratch;
  std::span<MutableArray> pools = scratch.span<MutableArray>(2 * key_caches.size());
  for (std::size_t i = 0; i < key_caches.size(); ++i) {
    check_pool("key_caches[" + std::to_string(i) + "]", key_caches[i], block_mapping);
    check_pool("value_caches[" + std::to_string(i) + "]", value_caches[i], block_mapping);
    pools[2 * i] = key_caches[i];
    pools[2 * i + 1] = value_caches[i];
  }
  const Executor executor = executor_of(threads);
  const Kernels& kernels = active_kernels();

  // Layers that share their KV pass one pool twice, and it must be copied once.
  std::sort(pools.begin(), pools.end(),
            [](const Array& a, const Array& b) { return std::less<>()(a.data, b.data); });
  const auto same = [](const Array& a, const Array& b) {
    return a.data == b.data && same_layout(a, b);
  };
  pools = {pools.begin(), std::unique(pools.begin(), pools.end(), same)};
  executor.run(pools.size(), [&](std::size_t i) {
    if (count_of(pools[i]) == 0) return;
    for (std::int64_t pair = 0; pair < block_mapping.shape[0]; ++pair) {
      const std::int64_t from = index_at(block_mapping, pair, 0);
      const std::int64_t to = index_at(block_mapping, pair, 1);
      if (from != to) copy_values(kernels, part_of(pools[i], from), part_of(pools[i], to));
    }
  });
}

}  // namespace tightkv
