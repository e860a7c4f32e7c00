#include <gtest/gtest.h>

#include <cstdlib>
#include <numeric>
#include <thread>

#include "allocation_hooks.h"
#include "llama_cpp/random_slots.h"

namespace tightkv::test {
namespace {

using llama::Cell;

// How far two saves of the same int4 pages may differ. Rounding again would make it 0.04.
constexpr double kHiddenBits = 5e-3;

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

std::vector<llama::Token> tokens_in(const DenseHost& host, const std::vector<Cell>& cells) {
  std::vector<llama::Token> tokens;
  tokens.reserve(cells.size());
  for (const Cell cell : cells) tokens.push_back(host.cache.cells()[cell].token);
  return tokens;
}

std::vector<float> numbers_in(const std::vector<DenseHost::Halves>& state) {
  std::vector<float> numbers;
  for (const DenseHost::Halves& rows : state)
    std::transform(rows.begin(), rows.end(), std::back_inserter(numbers), detail::from_float16);
  return numbers;
}

TEST(CellCache, RandomSlotsAgreeWithDenseAttention) {
  const char* given = std::getenv("TIGHTKV_STRESS_STEPS");
  const int seeds = given != nullptr ? std::max(std::stoi(given) / 400, 2) : 4;
  for (int seed = 0; seed < seeds; ++seed) {
    const bool exact = seed % 4 == 0 || seed % 4 == 3;
    RandomSlots slots(seed + 100 * isa().size(), seed % 2 == 0,
                      exact ? Format::kExact : Format::kInt8);
    for (int step = 0; step < 150; ++step) {
      ASSERT_LT(slots.step(), exact ? 4e-3 : 0.06) << "seed " << seed << ", step " << step;
    }
  }
}

TEST(CellCache, RestoresLoseNothingInAnyProcessAndAnyOrderOfCells) {
  std::vector<Cell> order = cells_from(0, 300);
  std::rotate(order.begin(), order.begin() + 170, order.end());
  std::swap_ranges(order.begin() + 10, order.begin() + 40, order.begin() + 200);
  std::vector<CellQuery> queries;
  for (auto end = order.begin(); end != order.end();) {
    const Cell own = *end++;
    queries.push_back({own, {order.begin(), end}});
  }
  auto host = std::make_unique<DenseHost>(1, 1, 1000, Format::kInt4, 16);
  host->batch(queries);
  std::vector<std::int32_t> distances(1000, -5);
  host->shift(distances);
  const std::vector<llama::Token> tokens = tokens_in(*host, cells_from(0, 300));
  auto state = host->save(cells_from(0, 300));
  const std::vector<float> first = numbers_in(state);
  const std::size_t bytes = host->bytes();
  for (int round = 1; round <= 8; ++round) {
    std::vector<Cell> cells = cells_from(333, 633);
    for (Cell& cell : cells) cell = round % 3 == 0 ? 3 * (cell - 333) : cell;
    host = std::make_unique<DenseHost>(1, 1, 1000, Format::kInt4, 16);
    if (round % 2 == 0) host->pages();
    host->restore(state, cells);
    EXPECT_LT(host->batch({{-1, cells}}), 0.03);
    EXPECT_LE(host->bytes(), bytes);
    EXPECT_EQ(tokens_in(*host, cells), tokens);
    state = host->save(cells);
    ASSERT_LT(relative_error(numbers_in(state), first), kHiddenBits) << round;
  }
}

TEST(CellCache, RowsThatWereChangedAfterSavingAreTakenAsTheyAre) {
  DenseHost host(1, 1, 600, Format::kInt4);
  host.batch(reading(0, 250));
  auto state = host.save(cells_from(0, 250));
  for (const int part : {0, 1, 5})
    state[part][(40 + 30 * part) * DenseHost::width(DenseHost::parts()[part]) + 5] =
        detail::to_float16(9) | 1;
  state[0][100 * DenseHost::width({}) + 4] ^= 1;  // A label.
  host.restore(state, cells_from(300, 550));
  EXPECT_LT(host.error_of(host.save(cells_from(300, 550)), cells_from(300, 550)), 2e-3);
  EXPECT_GE(host.cache.restored().unlabelled, 1);
}

TEST(CellCache, ARestoreThatStopsHalfWayLeavesTheNextOneRight) {
  DenseHost host(1, 1, 600, Format::kInt8);
  host.batch(reading(0, 100));
  const auto state = host.save(cells_from(0, 100));
  for (const int parts : {1, 4}) {
    for (int i = 0; i < parts; ++i) {
      const llama::Part part = DenseHost::parts()[i];
      host.cache.write(part, 400 * DenseHost::width(part), std::as_bytes(std::span(state[i])));
    }
    host.restore(state, cells_from(250, 350));
    EXPECT_LT(host.batch(reading(500, 501, cells_from(250, 350))), 0.03);
    EXPECT_THROW(host.batch(reading(500, 501, cells_from(200, 250))), std::invalid_argument);
  }
}

TEST(CellCache, ShiftsEncodeNothingAgain) {
  DenseHost host(2, 1, 400, Format::kInt4);
  const std::vector<Cell> cells = cells_from(0, 300);
  host.batch(reading(0, 300));
  const double fresh = host.error_of(host.save(cells), cells);
  for (int round = 0; round < 12; ++round) {
    std::vector<std::int32_t> positions(400);
    std::fill(positions.begin() + 10 * round + 10, positions.begin() + 300, -7);
    host.shift(positions, round % 2 == 0 ? 1.05F : 1);
    host.batch(reading(300, 301, cells));
  }
  EXPECT_LT(host.error_of(host.save(cells), cells), 1.05 * fresh);
  EXPECT_EQ(host.cache.cells()[299].token.position, 299 - 12 * 7);
}

TEST(CellCache, AShiftThatFailsStopsOnlyWhatItShouldHaveMoved) {
  DenseHost host(2, 1, 100, Format::kExact);
  host.batch(reading(0, 20));
  host.batch(reading(20, 40));
  std::vector<std::int32_t> positions(100);
  std::fill_n(positions.begin(), 20, 3);
  host.cache.note_failed_shift(positions);
  EXPECT_THROW(host.batch(reading(50, 51, cells_from(0, 20))), std::invalid_argument);
  EXPECT_LT(host.batch(reading(50, 51, cells_from(20, 40))), 1e-3);
  host.shift(positions);
  EXPECT_LT(host.batch(reading(51, 52, cells_from(0, 20))), 1e-3);
}

TEST(CellCache, CopiesSharePagesAndOverwrittenCellsFreeThem) {
  DenseHost host(3, 2, 600, Format::kInt8);
  host.batch(reading(0, 512));
  const std::size_t full = host.bytes();
  host.copy_stream(0, 1);
  host.batch(reading(1112, 1113, cells_from(600, 1112)));
  EXPECT_LT(host.bytes(), 1.3 * full);
  host.pages().forget(1, 600);
  host.pages().forget(601, 1200);
  host.batch(reading(0, 1));
  EXPECT_LT(host.bytes(), 0.3 * full);
}

TEST(CellCache, JoiningSequencesEncodesNothingAgain) {
  DenseHost host(3, 1, 600, Format::kInt4);
  host.batch(reading(0, 260));
  host.batch(reading(260, 520));
  const std::vector<float> before = numbers_in(host.save(cells_from(4, 260)));
  host.batch(reading(520, 521, cells_from(0, 520)));
  EXPECT_LT(relative_error(numbers_in(host.save(cells_from(4, 260))), before), kHiddenBits);
}

TEST(CellCache, AWindowThatReusesItsCellsStaysSmall) {
  for (const int per_batch : {1, 25}) {
    DenseHost host(4, 1, 100, Format::kInt8);
    std::size_t most = 0;
    for (int position = 0; position < 500;) {
      std::vector<CellQuery> queries;
      for (; std::ssize(queries) < per_batch; ++position) {
        CellQuery& query = queries.emplace_back(
            CellQuery{position % 100, cells_from(std::max(position - 59, 0), position + 1)});
        for (Cell& cell : query.seen) cell %= 100;
      }
      ASSERT_LT(host.batch(queries), 0.04) << position;
      if (position <= 200) most = std::max(most, host.bytes());
    }
    EXPECT_LT(host.bytes(), 1.3 * most);
  }
}

TEST(CellCache, AKeyThatOverflowsSpoilsOnlyWhatSeesItAndIsSavedSo) {
  DenseHost host(5, 1, 200, Format::kInt8);
  host.overflowing = 10;
  std::vector<CellQuery> queries = reading(0, 20);
  for (const CellQuery& query : reading(20, 40)) queries.push_back(query);
  EXPECT_LT(host.batch(queries), 0.03);
  const auto state = host.save(cells_from(0, 20));
  host.pages().forget(0, 20);
  host.restore(state, cells_from(100, 120));
  host.overflowing = 110;
  EXPECT_LT(host.batch({{40, cells_from(20, 41)}, {120, cells_from(100, 121)}}), 0.03);
}

TEST(CellCache, ABiasOrAnEmptyCellIsNeverAttended) {
  DenseHost host(5, 1, 2, Format::kExact);
  EXPECT_THROW(host.batch({{0, {0, 1}}}), std::invalid_argument);
  const std::array<float, 2> biased{0, -1};
  const llama::Mask mask{reinterpret_cast<const std::byte*>(biased.data()), DType::kFloat32, 8, 1,
                         2};
  EXPECT_THROW(host.pages().batch()->add_mask({&mask, 1}), llama::Unservable);
}

TEST(CellCacheOutOfMemory, NoLaterResultIsWrong) {
  if (!kAllocationsAreHooked) GTEST_SKIP();
  int failures = 0;
  for (const bool unified : {true, false}) {
    RandomSlots slots(6, unified, unified ? Format::kInt8 : Format::kExact);
    std::mt19937 random(7);
    for (int step = 0; step < 250; ++step) {
      ASSERT_LT(slots.step(), 0.06) << step;
      failing_allocation = allocations + 1 + static_cast<std::int64_t>(random() % 400);
      try {
        const double error = slots.decode(DenseHost::kLayers);
        failing_allocation = -1;
        ASSERT_LT(error, 0.06) << step;
      } catch (const std::bad_alloc&) {
        if (llama::PagedCells* pages = slots.host.cache.pages()) pages->abandon_batch();
        ++failures;
      }
    }
  }
  EXPECT_GT(failures, 150);
}

TEST(CellCacheOutOfMemory, ASaveNeedsNoMemory) {
  if (!kAllocationsAreHooked) GTEST_SKIP();
  DenseHost host(6, 1, 400, Format::kInt4);
  host.batch(reading(0, 300));
  const auto expected = host.save(cells_from(0, 300));
  auto state = expected;
  const std::vector<llama::Part> parts = DenseHost::parts();
  std::thread([&] {  // It has no scratch memory yet.
    exhausted_from = allocations + 1;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      std::fill(state[i].begin(), state[i].end(), 0);
      host.cache.read(parts[i], 0, std::as_writable_bytes(std::span(state[i])),
                      llama::Reading::kToSave);
    }
    exhausted_from = kNever;
  })
      .join();
  EXPECT_EQ(state, expected);
}

}  // namespace
}  // namespace tightkv::test
