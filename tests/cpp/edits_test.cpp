// What only the C++ library offers of editing. The stress test covers it against a model.
#include <gtest/gtest.h>

#include "cache/splice.h"
#include "engines/refusal.h"
#include "reference.h"

namespace tightkv::test {
namespace {

const Rope kPartialRope{{1, 0.3, 0.05, 0.001}};
const LayerOptions kWithoutRope{
    .kv_heads = 2, .head_dim = 32, .format = Format::kInt4, .recent = 0};

Sequence moved(const Sequence& sequence, std::int64_t start, std::int64_t stop, std::int64_t by,
               float stretch = 1) {
  return detail::with_keys_moved(sequence, std::array{detail::MovedLayer{0, stretch}},
                                 std::array{detail::KeyMove{start, stop, by}});
}

/// Keys and values by token, so that sequences can be compared whatever their positions.
std::vector<float> rows_of(const Sequence& sequence, std::size_t start, std::size_t stop) {
  const Tokens lane = sequence.read(0, 1);
  std::vector<float> rows;
  for (std::size_t i = start * 32; i < stop * 32; ++i)
    rows.insert(rows.end(), {lane.keys[i], lane.values[i]});
  return rows;
}

std::size_t bytes_when_fresh(const LayerOptions& layer, std::int64_t tokens) {
  const Cache cache({.layers = {layer}});
  Sequence sequence = cache.sequence();
  Step(0, static_cast<int>(tokens), layer).attend(sequence);
  return cache.stats().bytes;
}

void expect_right_attention(Sequence& sequence, const LayerOptions& layer) {
  for (const int tokens : {1, 5, 40}) {
    Step step(tokens, tokens, layer, 3);
    const std::vector<double> expected = expected_output(sequence, layer, step);
    EXPECT_LT(relative_error(step.attend(sequence), expected), 0.03) << tokens;
  }
}

TEST(MovedKeys, ACacheCanLearnItsRopeLate) {
  const Cache cache({.layers = {kWithoutRope}});
  Sequence sequence = cache.sequence();
  Step(0, 100, kWithoutRope).attend(sequence);
  EXPECT_TRUE(refuses([&] { moved(sequence, 0, 10, 1); }, "layer 0 has no rope"));
  EXPECT_TRUE(
      refuses([&] { detail::set_rope(cache, 0, {std::vector(17, 1.0)}); }, "17 frequencies"));
  detail::set_rope(cache, 0, kPartialRope);
  EXPECT_FALSE(detail::keys_have_moved(sequence, 0));
  sequence.remove(10, 20, true);
  EXPECT_TRUE(detail::keys_have_moved(sequence, 0));
}

TEST(MovedKeys, TurningThereAndBackRestoresEveryBit) {
  const Cache cache({.layers = {kWithoutRope}});
  detail::set_rope(cache, 0, kPartialRope);
  Sequence sequence = cache.sequence();
  Step(0, 300, kWithoutRope).attend(sequence);
  const std::vector<float> before = contents(cache, sequence);
  const std::size_t bytes = cache.stats().bytes;

  Tokens expected = sequence.read(0, 1);
  for (std::size_t i = 30; i < 290; ++i)
    turn_row(kPartialRope, 1'000'000'000, &expected.keys[i * 32]);
  sequence = moved(sequence, 30, 290, 1'000'000'000);
  EXPECT_LT(relative_error(sequence.read(0, 1).keys, expected.keys), 1e-6);
  EXPECT_EQ(cache.stats().bytes, bytes);

  EXPECT_TRUE(refuses([&] { moved(sequence, 0, 300, 2'000'000'000); }, "passes the limit"));
  EXPECT_TRUE(refuses([&] { moved(sequence, 0, 301, 1); }, "0 to 301"));
  EXPECT_EQ(contents(cache, moved(sequence, 30, 290, -1'000'000'000)), before);
}

TEST(MovedKeys, AStretchScalesTheRotaryChannelsOfOldKeysOnly) {
  const Cache cache({.layers = {kWithoutRope}});
  detail::set_rope(cache, 0, kPartialRope);
  Sequence sequence = cache.sequence();
  Step(0, 150, kWithoutRope).attend(sequence);
  Tokens expected = sequence.read(0, 1);
  for (std::size_t i = 0; i < expected.keys.size(); ++i) expected.keys[i] *= i % 32 < 8 ? 1.25F : 1;
  sequence = moved(sequence, 0, 0, 0, 1.25F);
  EXPECT_LT(relative_error(sequence.read(0, 1).keys, expected.keys), 1e-6);
  expect_right_attention(sequence, kWithoutRope);
}

TEST(Cuts, APageThatWasCutIsFilledAgain) {
  for (const int kept : {1, 8, 50}) {
    LayerOptions layer = kWithoutRope;
    layer.recent = 16;
    const Cache cache({.layers = {layer}});
    Sequence sequence = cache.sequence();
    Step(0, 100, layer).attend(sequence);
    const std::vector<float> oldest = rows_of(sequence, 0, 60);
    for (unsigned turn = 1; sequence.length() < 700; ++turn) {
      const Step step(turn, kept + 100, layer);
      sequence.append(0, step.k.in(), step.v.in());
      const auto length = static_cast<std::size_t>(sequence.length() - 100);
      const std::vector<float> newest = rows_of(sequence, length - kept, length);
      sequence.rollback(100);
      ASSERT_EQ(rows_of(sequence, length - kept, length), newest);
    }
    EXPECT_EQ(rows_of(sequence, 0, 60), oldest);
    EXPECT_LT(cache.stats().bytes, 1.5 * bytes_when_fresh(layer, sequence.length())) << kept;
    expect_right_attention(sequence, layer);
  }
}

TEST(Cuts, ShortPiecesArePackedWithNoValueRoundedAgain) {
  for (const bool close_gap : {false, true}) {
    LayerOptions layer = kWithoutRope;
    layer.rope = kPartialRope;
    const Cache cache({.layers = {layer}});
    Sequence sequence = cache.sequence();
    Step(0, 2000, layer).attend(sequence);
    const Tokens before = sequence.read(0, 1);
    std::vector<float> values(before.values.begin(), before.values.begin() + 20 * 32);
    for (std::ptrdiff_t start = 20; start < 2000; start += 60) {
      values.insert(values.end(), before.values.begin() + (start + 45) * 32,
                    before.values.begin() + (start + 60) * 32);
    }
    for (std::int64_t start = 1940; start >= 20; start -= 60)
      sequence.remove(start, start + 45, close_gap);
    EXPECT_EQ(sequence.read(0, 1).values, values);
    EXPECT_LT(cache.stats().bytes, 1.5 * bytes_when_fresh(layer, std::ssize(values) / 32));
    expect_right_attention(sequence, layer);
  }
}

TEST(Cuts, AttentionReadsPagesWithAGapAfterEveryFewTokens) {
  for (const FormatCase& one : kFormatCases) {
    LayerOptions layer = kWithoutRope;
    layer.format = one.format;
    layer.rope = Rope{kPartialRope.inv_freq, one.format == Format::kInt8};
    Sequence sequence = Cache({.layers = {layer}}).sequence();
    Step(0, 400, layer).attend(sequence);
    for (std::int64_t start = 390; start > 0; start -= 4)
      sequence.remove(start, start + 1, start > 100);
    expect_right_attention(sequence, layer);
  }
}

TEST(Splice, JoinsPiecesAsTheyAreStored) {
  const Cache cache({.layers = {kWithoutRope}});
  Sequence first = cache.sequence();
  Sequence second = cache.sequence();
  Step(0, 300, kWithoutRope).attend(first);
  Step(1, 300, kWithoutRope).attend(second);
  const std::size_t bytes = cache.stats().bytes;
  Sequence joined = detail::splice(
      cache,
      std::array<detail::Piece, 3>{{{&second, 100, 200}, {&first, 0, 70}, {&second, 210, 250}}});
  EXPECT_EQ(cache.stats().bytes, bytes);
  std::vector<float> expected = rows_of(second, 100, 200);
  for (const auto& rows : {rows_of(first, 0, 70), rows_of(second, 210, 250)})
    expected.insert(expected.end(), rows.begin(), rows.end());
  first.close();
  second.close();
  detail::settle(joined);
  EXPECT_EQ(rows_of(joined, 0, 210), expected);
  expect_right_attention(joined, kWithoutRope);
}

TEST(ThreadsForACall, ReplaceTheCachesCountAndThenGo) {
  std::size_t workers = 0;
  const auto run = [](void* most, std::size_t count, ParallelFor::Task task, void* argument) {
    *static_cast<std::size_t*>(most) = std::max(*static_cast<std::size_t*>(most), count);
    for (std::size_t i = 0; i < count; ++i) task(argument, i);
  };
  Sequence sequence =
      Cache({.layers = {kWithoutRope}, .threads = 2, .parallel_for = {run, &workers}}).sequence();
  const auto workers_with = [&](std::optional<int> threads) {
    workers = 0;
    Step(0, 500, kWithoutRope).attend(sequence, 0, {.threads = threads});
    return workers;
  };
  EXPECT_EQ(workers_with(5), 5);
  EXPECT_EQ(workers_with(1), 0);
  EXPECT_TRUE(refuses([&] { workers_with(0); }, "threads is 0"));
  EXPECT_EQ(workers_with(std::nullopt), 2);
}

}  // namespace
}  // namespace tightkv::test
