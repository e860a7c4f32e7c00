#include <gtest/gtest.h>

#include <cstring>
#include <new>
#include <set>

#include "cache/state.h"
#include "paging/heap.h"
#include "reference.h"

namespace tightkv::test {
namespace {

using detail::Block;

TEST(Heap, BlocksNeverOverlapAndAllMemoryReturns) {
  detail::Heap heap({});
  std::mt19937 generator(0);
  std::vector<Block*> live;
  const auto release = [&](std::size_t i) {
    Block* block = live[i];
    const auto mark = static_cast<std::byte>(block->bytes);
    ASSERT_EQ(block->data()[0], mark);
    ASSERT_EQ(block->data()[block->bytes - 1], mark);
    heap.free(block);
    live[i] = live.back();
    live.pop_back();
  };
  for (int step = 0; step < 2000; ++step) {
    if (step % 100 == 0) heap.trim();
    if (!live.empty() && generator() % 5 < 2) {
      release(generator() % live.size());
      continue;
    }
    const std::size_t bytes = 1 + generator() % (step % 200 == 0 ? 5'000'000 : 40'000);
    live.push_back(heap.allocate(bytes));
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(live.back()->data()) % 64, 0U);
    std::memset(live.back()->data(), static_cast<int>(bytes), bytes);
  }
  while (!live.empty()) release(0);
  heap.trim();
  EXPECT_EQ(heap.reserved_bytes(), 0U);
  EXPECT_THROW(heap.allocate(~std::size_t{0}), std::bad_alloc);
}

TEST(Pages, StaleNanNeverReachesTheOutput) {
  const Allocator poisoned{[](void* /*context*/, std::size_t bytes) {
                             return std::memset(::operator new (bytes, std::align_val_t{64}), 0xff,
                                                bytes);
                           },
                           [](void* /*context*/, void* memory, std::size_t /*bytes*/) {
                             ::operator delete (memory, std::align_val_t{64});
                           }};
  for (const int sinks : {4, 0}) {
    const Cache cache(
        {.layers = {{.kv_heads = 1, .head_dim = 64, .sinks = sinks}}, .allocator = poisoned});
    Sequence sequence = cache.sequence();
    const Array zeros(3, 1, 64);
    Array probe(3, 1, 64);
    Array nans(3, 1, 64);
    for (int t = 0; t < 3; ++t) probe.row(t, 0)[t] = 1;
    std::fill(nans.data.begin(), nans.data.end(), NAN);
    sequence.append(0, zeros.in(), probe.in());
    // A refused call leaves its NaNs in the unused slots of the page.
    EXPECT_THROW(sequence.append(0, nans.in(), nans.in()), std::invalid_argument);
    Array out(3, 1, 64);
    sequence.attend(0, zeros.in(), out.out());
    for (int c = 0; c < 64; ++c) EXPECT_NEAR(out.row(2, 0)[c], c < 3 ? 1.0 / 3 : 0, 1e-6);
  }
}

std::size_t bytes_of_distinct_blocks(const std::vector<Sequence>& sequences) {
  std::set<std::byte*> blocks;
  for (const Sequence& sequence : sequences) {
    for_each_block(detail::Access::state(sequence).layers,
                   [&](std::byte* data) { blocks.insert(data); });
  }
  std::size_t bytes = 0;
  for (std::byte* data : blocks) bytes += sizeof(Block) + detail::Pool::size_of(data);
  return bytes;
}

TEST(Pages, BytesAreAlwaysThoseOfTheDistinctLiveBlocks) {
  const LayerOptions layer{.kv_heads = 2, .head_dim = 32, .format = Format::kInt4, .recent = 20};
  const Cache cache({.layers = {layer}, .max_bytes = 150'000});
  std::vector<Sequence> sequences;
  std::mt19937 generator(0);
  int refusals = 0;
  for (int step = 0; step < 300; ++step) {
    if (sequences.empty()) sequences.push_back(cache.sequence());
    Sequence& sequence = sequences[generator() % sequences.size()];
    const std::vector<float> before = contents(cache, sequence);
    try {
      switch (generator() % 8) {
        case 0:
        case 1:
          sequences.push_back(sequence.fork());
          break;
        case 2:
          std::swap(sequence, sequences.back());
          sequences.pop_back();
          break;
        case 3:
          sequence.truncate(sequence.length() * 3 / 4);
          break;
        case 4:
          sequence.evict(0.6);
          break;
        default:
          Step(step, 1 + static_cast<int>(generator() % 90), layer).attend(sequence);
      }
    } catch (const CacheFull&) {
      ++refusals;
      ASSERT_EQ(contents(cache, sequence), before);
    }
    ASSERT_EQ(cache.stats().bytes, bytes_of_distinct_blocks(sequences));
  }
  EXPECT_GT(refusals, 10);
  sequences.clear();
  EXPECT_EQ(cache.stats().bytes + cache.stats().reserved_bytes, 0U);
}

TEST(Pages, ImpossibleTensorsAreRefused) {
  const Cache cache({.layers = {{.kv_heads = 1, .head_dim = 64}}});
  Sequence sequence = cache.sequence();
  const Array one(1, 1, 64);
  const void* data = one.data.data();
  constexpr std::int64_t kHuge = std::int64_t{1} << 62;
  for (const Tensor& bad : {Tensor{data, DType::kFloat32, {kHuge, 1, 64}, {0, 0, 1}},
                            Tensor{data, DType::kFloat32, {5, 1, 64}, {kHuge, 0, 1}},
                            Tensor{data, DType::kFloat32, {-1, 1, 64}, {64, 64, 1}},
                            Tensor{data, static_cast<DType>(9), {1, 1, 64}, {64, 64, 1}},
                            Tensor{nullptr, DType::kFloat32, {1, 1, 64}, {64, 64, 1}}}) {
    EXPECT_THROW(sequence.append(0, bad, bad), std::invalid_argument);
  }
  EXPECT_EQ(sequence.length(), 0);
}

}  // namespace
}  // namespace tightkv::test
