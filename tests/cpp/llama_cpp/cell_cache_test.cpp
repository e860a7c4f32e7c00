#include <gtest/gtest.h>

#include <numeric>

#include "allocation_hooks.h"
#include "llama_cpp/random_slots.h"

namespace tightkv::test {
namespace {

using llama::Cell;

const llama::PageSettings kExactPages{Format::kExact, Format::kExact};
constexpr llama::PageSettings kInt8Pages{Format::kInt8, Format::kInt8, 0};
constexpr llama::PageSettings kInt4Pages{Format::kInt4, Format::kInt4, 0};

std::vector<Cell> cells_from(Cell first, Cell stop) {
  std::vector<Cell> cells(stop - first);
  std::iota(cells.begin(), cells.end(), first);
  return cells;
}

/// Causal queries for the cells [first, stop), which see `earlier` too.
std::vector<CellQuery> reading(Cell first, Cell stop, std::vector<Cell> earlier = {}) {
  std::vector<CellQuery> queries;
  for (Cell cell = first; cell < stop; ++cell) {
    earlier.push_back(cell);
    queries.push_back({cell, earlier});
  }
  return queries;
}

TEST(CellCache, RandomSlotsAgreeWithDenseAttention) {
  for (unsigned seed = 0; seed < 4; ++seed) {
    const bool exact = seed < 2;
    RandomSlots slots(seed, seed % 2 == 0, exact ? kExactPages : kInt8Pages);
    for (int step = 0; step < 200; ++step) {
      ASSERT_LT(slots.step(), exact ? 3e-3 : 0.06) << "seed " << seed << ", step " << step;
    }
  }
}

TEST(CellCache, ARestoreGetsTheSavedPagesBack) {
  DenseHost host(1, 1, 700, kInt4Pages);
  host.batch(reading(0, 300));
  const auto first = host.save(cells_from(0, 300));
  auto state = first;
  for (int round = 1; round <= 8; ++round) {
    const std::vector<Cell> cells = cells_from(round % 2 * 333, round % 2 * 333 + 300);
    host.cache.forget(0, 700);
    host.restore(state, cells);
    EXPECT_FALSE(host.cache.cells().staged(cells[100]));
    host.batch(reading(650, 651, cells));
    state = host.save(cells);
    ASSERT_EQ(state, first) << round;
  }
}

TEST(CellCache, RowsThatWereChangedAfterSavingAreNotRelinked) {
  DenseHost host(1, 1, 300, kExactPages);
  host.batch(reading(0, 100));
  auto state = host.save(cells_from(0, 100));
  state[1][40 * DenseHost::width({1, llama::kKeys})] = detail::to_float16(9);
  host.restore(state, cells_from(100, 200));
  EXPECT_TRUE(host.cache.cells().staged(140));
  EXPECT_FALSE(host.cache.cells().staged(141));
  EXPECT_LT(host.batch(reading(200, 210, cells_from(100, 200))), 1e-3);
}

TEST(CellCache, ShiftsEncodeNothingAgain) {
  DenseHost host(2, 1, 400, kInt4Pages);
  const std::vector<Cell> cells = cells_from(0, 300);
  host.batch(reading(0, 300));
  const double fresh = host.error_of(host.save(cells), cells);
  for (int round = 0; round < 12; ++round) {
    std::vector<std::int32_t> positions(400);
    std::fill(positions.begin() + 10 * round + 10, positions.begin() + 300, -7);
    host.shift(positions);
    host.batch(reading(300, 301, cells));
  }
  EXPECT_LT(host.error_of(host.save(cells), cells), 1.05 * fresh);
}

TEST(CellCache, CopiesSharePagesAndOverwrittenCellsFreeThem) {
  DenseHost host(3, 2, 600, kInt8Pages);
  host.batch(reading(0, 512));
  const std::size_t full = host.cache.pools().bytes();
  host.copy_stream(0, 1);
  host.batch(reading(1112, 1113, cells_from(600, 1112)));
  EXPECT_LT(host.cache.pools().bytes(), 1.3 * full);
  host.cache.forget(1, 600);
  host.cache.forget(601, 1200);
  host.batch(reading(0, 1));
  EXPECT_LT(host.cache.pools().bytes(), 0.3 * full);
}

TEST(CellCache, ASlidingWindowIsRefusedAndNoTokenIsLost) {
  const auto window = [](Cell cell) { return CellQuery{cell, cells_from(cell - 19, cell + 1)}; };
  for (const int per_batch : {1, 20}) {
    DenseHost host(4, 1, 100, kExactPages);
    host.batch(reading(0, 20));
    const auto slide = [&] {
      for (Cell cell = 20; cell < 40;) {
        std::vector<CellQuery> queries;
        while (std::ssize(queries) < per_batch) queries.push_back(window(cell++));
        EXPECT_LT(host.batch(queries), 1e-3);
      }
    };
    EXPECT_THROW(slide(), llama::Unservable);
    host.cache.stage_everything();
    EXPECT_EQ(host.error_of(host.save(cells_from(0, 20)), cells_from(0, 20)), 0);
  }
}

TEST(CellCache, ABiasOrAnEmptyCellIsNeverAttended) {
  DenseHost host(5, 1, 2, kExactPages);
  EXPECT_THROW(host.batch({{0, {0, 1}}}), std::invalid_argument);
  const std::array<float, 2> biased{0, -1};
  const llama::Mask mask{reinterpret_cast<const std::byte*>(biased.data()), DType::kFloat32, 8, 1,
                         2};
  EXPECT_THROW(host.cache.plan({&mask, 1}, {}), llama::Unservable);
}

TEST(CellCacheOutOfMemory, NoLaterResultIsWrong) {
  if (!kAllocationsAreHooked) GTEST_SKIP();
  int failures = 0;
  for (const bool unified : {true, false}) {
    RandomSlots slots(6, unified, kExactPages);
    std::mt19937 random(7);
    for (int step = 0; step < 300; ++step) {
      ASSERT_LT(slots.step(), 3e-3) << step;
      failing_allocation = allocations + 1 + static_cast<std::int64_t>(random() % 400);
      try {
        const double error = slots.decode(DenseHost::kLayers);
        failing_allocation = -1;
        ASSERT_LT(error, 3e-3) << step;
      } catch (const std::bad_alloc&) {
        slots.host.cache.abandon_batch();
        ++failures;
      }
    }
  }
  EXPECT_GT(failures, 200);
}

}  // namespace
}  // namespace tightkv::test
