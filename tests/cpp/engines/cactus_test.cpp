#include <gtest/gtest.h>

#include "engines/refusal.h"
#include "reference.h"

namespace tightkv::test {
namespace {

using cactus::KVCache;
using cactus::Precision;
using Positions = std::vector<std::int64_t>;

constexpr int kCactusHeads = 2;
constexpr int kCactusDim = 40;  // Not a multiple of Cactus's groups.
const cactus::Layer kCactusLayer{.kv_heads = kCactusHeads, .head_dim = kCactusDim};

Positions join(std::initializer_list<std::pair<std::int64_t, std::int64_t>> ranges) {
  Positions positions;
  for (auto [begin, end] : ranges) {
    while (begin < end) positions.push_back(begin++);
  }
  return positions;
}

/// Tokens whose keys and values depend only on their positions, which must be below 2,000.
struct Chunk {
  explicit Chunk(const Positions& positions)
      : k(std::ssize(positions), kCactusHeads, kCactusDim), v(k.tokens, kCactusHeads, kCactusDim) {
    static const Array all = Array::normal(0, 2000, 2 * kCactusHeads, kCactusDim);
    for (int i = 0; i < k.tokens; ++i) {
      std::copy_n(all.row(positions[i], 0), kCactusHeads * kCactusDim, k.row(i, 0));
      std::copy_n(all.row(positions[i], kCactusHeads), kCactusHeads * kCactusDim, v.row(i, 0));
    }
  }

  Chunk(std::int64_t begin, std::int64_t end) : Chunk(join({{begin, end}})) {}

  [[nodiscard]] cactus::Rows rows() const { return {k.in(), v.in()}; }

  Array k, v;
};

/// Appends to a cache of one layer.
void grow(KVCache& cache, std::int64_t tokens) {
  const Chunk chunk(cache.tokens_seen(0), cache.tokens_seen(0) + tokens);
  cache.update_from_graph(std::array{chunk.rows()}, tokens);
}

/// Checks what a layer lists, what it reads back, and what a new token attends to.
void expect_holds(const KVCache& cache, int layer, const Positions& positions,
                  double error = 0.015) {
  ASSERT_EQ(cache.positions(layer), positions);
  ASSERT_EQ(cache.rows_held(layer), std::ssize(positions));
  const Chunk held(positions);
  Chunk read(Positions(positions.size()));
  cache.read(layer, read.k.out(), read.v.out());
  if (!positions.empty()) {
    EXPECT_LT(relative_error(read.k.data, held.k.data), error);
    EXPECT_LT(relative_error(read.v.data, held.v.data), error);
  }

  const LayerOptions exact{
      .kv_heads = kCactusHeads, .head_dim = kCactusDim, .format = Format::kExact};
  Sequence history = Cache({.layers = {exact}, .dtype = DType::kFloat32}).sequence();
  history.append(0, held.k.in(), held.v.in());
  Step step(1, 1, exact, 2);
  cache.attend(layer, step.q.in(), {step.k.in(), step.v.in()}, step.out.out());
  EXPECT_LT(relative_error(step.out.data, expected_output(history, exact, step)), 2 * error);
}

TEST(Cactus, TheWindowCountsItsSinks) {
  KVCache cache({.layers = {kCactusLayer}, .window = 8, .sinks = 2});
  for (int seen = 1; seen <= 140; ++seen) {
    grow(cache, 1);
    expect_holds(cache, 0, join({{0, std::min(seen, 2)}, {std::max(2, seen - 6), seen}}));
    EXPECT_EQ(cache.tokens_seen(0), seen);
  }
  cache.reset();
  EXPECT_EQ(cache.stats().bytes, 0);
  grow(cache, 3);
  expect_holds(cache, 0, join({{0, 3}}));
}

TEST(Cactus, AChunkAttendsAsItsTokensWouldOneByOne) {
  KVCache cache({.layers = {kCactusLayer}, .precision = Precision::kFloat16, .window = 20});
  grow(cache, 15);
  const Chunk chunk(15, 45);
  Array together(30, kCactusHeads, kCactusDim);
  cache.attend(0, chunk.v.in(), chunk.rows(), together.out());
  std::vector<float> apart;
  for (int position = 15; position < 45; ++position) {
    const Chunk token(position, position + 1);
    Array out(1, kCactusHeads, kCactusDim);
    cache.attend(0, token.v.in(), token.rows(), out.out());
    apart.insert(apart.end(), out.data.begin(), out.data.end());
    grow(cache, 1);
  }
  EXPECT_LT(relative_error(together.data, apart), 1e-5);
}

TEST(Cactus, LayersHaveTheirOwnSizesAndWindowsOrShareAnothers) {
  KVCache cache({.layers = {{.kv_heads = 1, .head_dim = 96},
                            {},
                            {.kv_heads = kCactusHeads, .head_dim = kCactusDim, .window = 10},
                            {.shares = 2}},
                 .window = 0});
  const Array wide = Array::normal(0, 100, 1, 96);
  const Chunk chunk(0, 100);
  cache.update_from_graph(std::array<cactus::Rows, 4>{{{wide.in(), wide.in()}, {}, chunk.rows()}},
                          100);
  EXPECT_EQ(cache.rows_held(0), 100);
  expect_holds(cache, 3, join({{0, 4}, {94, 100}}));
  EXPECT_TRUE(refuses([&] { cache.update_from_npu(3, chunk.rows()); }, "update that one"));
  EXPECT_TRUE(refuses([&] { return cache.rows_held(1); }, "layer 1 has no rows"));
  EXPECT_TRUE(refuses([&] { return cache.rows_held(4); }, "layer is 4"));
  EXPECT_TRUE(refuses([] { KVCache({.layers = {kCactusLayer, {.shares = 1}}}); }, "holds no rows"));
}

TEST(Cactus, ExportsItsRowsInGroupsOf32) {
  KVCache cache({.layers = {kCactusLayer}, .window = 100});
  EXPECT_TRUE(cache.export_int8(0).keys.empty());
  grow(cache, 300);
  const cactus::Int8Rows rows = cache.export_int8(0);
  ASSERT_EQ(rows.key_scales.size(), 100 * kCactusHeads * 2);
  std::vector<float> keys;
  std::vector<float> values;
  for (std::size_t i = 0; i < rows.keys.size(); ++i) {
    const std::size_t group = i / kCactusDim * 2 + i % kCactusDim / 32;
    keys.push_back(static_cast<float>(rows.keys[i]) * rows.key_scales[group]);
    values.push_back(static_cast<float>(rows.values[i]) * rows.value_scales[group]);
  }
  const Chunk held(join({{0, 4}, {204, 300}}));
  EXPECT_LT(relative_error(keys, held.k.data), 0.015);
  EXPECT_LT(relative_error(values, held.v.data), 0.015);
}

TEST(Cactus, AgreesWithAListOfRowsUnderRandomCalls) {
  constexpr std::int64_t kWindow = 200, kSinks = 4;
  for (unsigned seed = 0; seed < 3; ++seed) {
    std::mt19937 random(seed);
    KVCache cache({.layers = {kCactusLayer}, .window = kWindow, .sinks = kSinks});
    Positions held;
    for (std::int64_t seen = 0; seen < 1500;) {
      const auto choice = random() % 8;
      const std::int64_t count = 1 + random() % (choice % 2 == 0 ? 5 : 150);
      if (choice < 5 || seen < count) {
        grow(cache, count);
        for (int i = 0; i < count; ++i) held.push_back(seen++);
        const auto after_sinks = std::lower_bound(held.begin(), held.end(), kSinks);
        held.erase(after_sinks,
                   held.end() - std::min<std::int64_t>(held.end() - after_sinks, kWindow - kSinks));
      } else if (choice < 7) {
        const std::int64_t start = std::max<std::int64_t>(seen - count - random() % 100, 0);
        cache.remove_token_range(start, count);
        std::erase_if(held, [&](std::int64_t p) { return p >= start && p < start + count; });
      } else {
        cache.compact_to_windows(std::array{count});
        held.erase(held.begin(), held.end() - std::min<std::int64_t>(count, std::ssize(held)));
      }
      ASSERT_NO_FATAL_FAILURE(expect_holds(cache, 0, held));
    }
  }
}

// Cactus's own cache has each of the defects below.

TEST(CactusDefects, NeitherSlidingNorAWholeHistoryRewritesOldRows) {
  KVCache cache({.layers = {kCactusLayer}, .window = 300});
  grow(cache, 900);
  Chunk before(0, 300);
  cache.read(0, before.k.out(), before.v.out());
  for (int position = 900; position < 1000; ++position) {
    Positions history(300, 0);  // Other rows than those held, so that storing them would show.
    history.push_back(position);
    cache.update_from_graph(std::array{Chunk(history).rows()}, 1);
  }
  expect_holds(cache, 0, join({{0, 4}, {704, 1000}}));
  Chunk after(0, 300);
  cache.read(0, after.k.out(), after.v.out());
  EXPECT_TRUE(std::equal(after.k.row(4, 0), after.k.row(190, 0), before.k.row(104, 0)));
}

TEST(CactusDefects, NpuLayersComeInAnyOrderAndKeepTheirPrecision) {
  KVCache cache({.layers = {kCactusLayer, kCactusLayer, kCactusLayer},
                 .precision = Precision::kFloat16,
                 .window = 0});
  cache.update_from_npu(2, Chunk(0, 70).rows());
  cache.update_from_npu(1, Chunk(0, 70).rows());
  cache.update_from_npu(2, Chunk(70, 150).rows());
  EXPECT_EQ(cache.tokens_seen(0), 0);
  EXPECT_EQ(cache.tokens_seen(2), 150);
  expect_holds(cache, 1, join({{0, 70}}), 5e-4);
  expect_holds(cache, 2, join({{0, 150}}), 5e-4);
}

TEST(CactusDefects, SinksSurviveAFirstChunkLongerThanTheWindow) {
  KVCache cache({.layers = {kCactusLayer}, .window = 512});
  cache.update_from_npu(0, Chunk(0, 600).rows());
  expect_holds(cache, 0, join({{0, 4}, {92, 600}}));
}

TEST(CactusDefects, AStepMayExceedTheWindowAndSinksMayNot) {
  KVCache cache({.layers = {kCactusLayer}, .window = 16});
  grow(cache, 5);
  grow(cache, 200);
  expect_holds(cache, 0, join({{0, 4}, {193, 205}}));
  EXPECT_TRUE(
      refuses([] { KVCache({.layers = {kCactusLayer}, .window = 4}); }, "counts the 4 sinks"));
}

TEST(CactusDefects, ABufferOfAnotherSizeIsRefusedAndNoLayerAdvances) {
  KVCache cache({.layers = {kCactusLayer, kCactusLayer}});
  const Chunk good(0, 3);
  Chunk bad(0, 4);
  const auto update = [&] { cache.update_from_graph(std::array{good.rows(), bad.rows()}, 3); };
  EXPECT_TRUE(refuses(update, "layers[1].keys has 4 rows"));
  bad = good;
  bad.v.data.back() = NAN;
  EXPECT_TRUE(refuses(update, "layers[1].values[2, 1, 39] is NaN"));
  EXPECT_EQ(cache.tokens_seen(0), 0);
}

TEST(CactusDefects, RemovalReusesNoPositionAndMixesUpNoScales) {
  KVCache cache({.layers = {kCactusLayer}, .window = 200});
  grow(cache, 200);
  cache.remove_token_range(50, 70);
  EXPECT_EQ(cache.tokens_seen(0), 200);
  grow(cache, 80);  // The room that was freed fills before the window slides.
  expect_holds(cache, 0, join({{0, 4}, {14, 50}, {120, 280}}));
  EXPECT_TRUE(refuses([&] { cache.remove_token_range(270, 11); }, "within the 280 tokens seen"));
}

TEST(CactusDefects, EachLayerAttendsOverItsOwnLengthAfterCompaction) {
  KVCache cache({.layers = {kCactusLayer, kCactusLayer}, .window = 0});
  const Chunk chunk(0, 500);
  cache.update_from_graph(std::array{chunk.rows(), chunk.rows()}, 500);
  const std::size_t bytes = cache.stats().bytes;
  cache.compact_to_windows(Positions{30, 0});
  expect_holds(cache, 0, join({{470, 500}}));
  expect_holds(cache, 1, join({{0, 500}}));
  EXPECT_LT(cache.stats().bytes, bytes * 3 / 4);
}

}  // namespace
}  // namespace tightkv::test
