// Sequences that leave as float16 rows, and come back.
#include <gtest/gtest.h>

#include "cache/splice.h"
#include "formats/dtype.h"
#include "reference.h"
#include "rows/export.h"
#include "rows/import.h"

namespace tightkv::test {
namespace {

using detail::Side;

constexpr int kSetAside = 8;
constexpr std::array kSides{Side::kKeys, Side::kValues};

/// One side of a layer: [tokens][heads][dim].
struct Halves : detail::RowTargets {
  Halves(std::int64_t tokens, std::int64_t row_size) : width(row_size), data(tokens * width) {}

  [[nodiscard]] std::uint16_t* row(std::int64_t position) const override {
    return &data[position * width];
  }

  std::int64_t width;
  mutable std::vector<std::uint16_t> data;
};

using Saved = std::vector<Halves>;  // By Side.

Saved save(const Cache& cache, const Sequence& sequence, int set_aside = kSetAside) {
  const LayerOptions& layer = cache.options().layers[0];
  Saved saved{{sequence.length(), layer.kv_heads * layer.head_dim},
              {sequence.length(), layer.kv_heads * *layer.value_dim}};
  for (int side = 0; side < 2; ++side)
    detail::export_rows(sequence, 0, kSides[side], {0, sequence.length()}, set_aside, saved[side]);
  return saved;
}

Sequence restore(const Cache& cache, const Saved& saved, int set_aside = kSetAside) {
  const std::size_t tokens = saved[0].data.size() / saved[0].width;
  detail::RowImporter importer(cache, tokens, set_aside, detail::Precision::kEightBits);
  for (int side = 0; side < 2; ++side) {
    std::vector<const std::uint16_t*> rows;
    for (std::size_t i = 0; i < tokens; ++i)
      rows.push_back(saved[side].row(static_cast<std::int64_t>(i)));
    importer.add(0, kSides[side], rows);
  }
  return importer.finish();
}

std::vector<float> numbers_in(const Saved& saved) {
  std::vector<float> numbers;
  for (const Halves& side : saved) {
    for (const std::uint16_t half : side.data) numbers.push_back(detail::from_float16(half));
  }
  return numbers;
}

/// In the order of `numbers_in`.
std::vector<float> numbers_in(const Cache& cache, const Sequence& sequence) {
  const LayerOptions& layer = cache.options().layers[0];
  Array keys(sequence.length(), layer.kv_heads, layer.head_dim);
  Array values(sequence.length(), layer.kv_heads, *layer.value_dim);
  sequence.read_range(0, 0, keys.out(), values.out());
  keys.data.insert(keys.data.end(), values.data.begin(), values.data.end());
  return keys.data;
}

LayerOptions layer_of(Format format, int dim = 64) {
  return {.kv_heads = 2,
          .head_dim = dim,
          .format = format,
          .recent = 20,
          .rope = Rope{{1, 0.3, 0.05, 0.001}}};
}

Sequence filled(const Cache& cache, int tokens) {
  Sequence sequence = cache.sequence();
  Step(0, tokens, cache.options().layers[0]).attend(sequence);
  return sequence;
}

TEST(Rows, TripsLoseNothingInAnyFormat) {
  for (const FormatCase& keys : kFormatCases) {
    for (const auto& [values, dim] : {std::pair(keys.format, 64),
                                      {Format::kInt4, 128},
                                      {Format::kExact, 80},
                                      {keys.format, 80}}) {
      SCOPED_TRACE(testing::Message()
                   << static_cast<int>(keys.format) << static_cast<int>(values) << " " << dim);
      LayerOptions layer = layer_of(keys.format, dim);
      layer.value_format = values;
      const Cache cache({.layers = {layer}});
      Sequence sequence = filled(cache, 400);
      const std::vector<float> before = numbers_in(cache, sequence);
      const std::size_t bytes = cache.stats().bytes;
      const bool is_coarse = keys.format > Format::kInt8;  // Its rows give up more bits.
      for (int trip = 0; trip < 6; ++trip) {
        const Saved saved = save(cache, sequence);
        ASSERT_LT(relative_error(numbers_in(saved), before), is_coarse ? 6e-3 : 1.5e-3);
        sequence = restore(cache, saved);
      }
      // The coarse codes of a padded head may not be found again, and its rows then stay floats.
      const bool floats = dim == 80 && is_coarse;
      EXPECT_LT(relative_error(numbers_in(cache, sequence), before), floats ? 6e-3 : 5e-4);
      EXPECT_TRUE(floats || cache.stats().bytes <= bytes);
    }
  }
}

TEST(Rows, TripsLoseNothingOfAChatThatIsEditedAndShifted) {
  const Cache cache({.layers = {layer_of(Format::kInt4)}});
  Sequence sequence = filled(cache, 200);
  std::mt19937 random(1);
  for (unsigned turn = 1; turn < 40; ++turn) {
    const auto below = [&](std::int64_t limit) {
      return static_cast<std::int64_t>(random() % limit);
    };
    Step(turn, 30 + static_cast<int>(below(40)), layer_of(Format::kInt4)).attend(sequence);
    sequence.rollback(below(40));
    const std::int64_t start = below(sequence.length() - 10);
    if (turn % 3 == 0) sequence.remove(start, start + below(10), true);
    if (turn % 7 == 0)
      sequence = detail::with_keys_moved(sequence, std::array{detail::MovedLayer{0, 1.1F}}, {});
    const std::vector<float> before = numbers_in(cache, sequence);
    sequence = restore(cache, save(cache, sequence));
    // Open pages may be sealed on arrival, which their first rounding is, so only old tokens count.
    const std::vector<float> after = numbers_in(cache, sequence);
    const std::size_t old = (sequence.length() - 160) * 128;
    ASSERT_LT(relative_error(std::span(after).first(old), std::span(before).first(old)), 1e-3)
        << turn;
  }
  EXPECT_LT(cache.stats().bytes, 0.5 * 2 * numbers_in(cache, sequence).size());
}

TEST(Rows, ASequenceGoesOnRoundingAsItsQueriesHaveTaughtIt) {
  for (const Format values : {Format::kInt4, Format::kExact}) {
    LayerOptions layer = layer_of(Format::kInt4);
    layer.value_format = values;
    const Cache cache({.layers = {layer}});
    Sequence original = filled(cache, 600);
    Sequence restored = restore(cache, save(cache, original));
    const Step step(1, 200, layer);
    std::vector<std::vector<float>> newest;
    for (Sequence* sequence : {&original, &restored}) {
      sequence->append(0, step.k.in(), step.v.in());
      const std::vector<float> keys = sequence->read(0, 1).keys;
      newest.emplace_back(keys.begin() + 644 * 64, keys.end());
    }
    EXPECT_EQ(newest[0], newest[1]);
  }
}

TEST(Rows, DamagedRowsAreTakenAsPlainNumbers) {
  const Cache cache({.layers = {layer_of(Format::kInt4)}});
  const Saved whole = save(cache, filled(cache, 300));
  std::mt19937 random(2);
  for (int attempt = 0; attempt < 60; ++attempt) {
    Saved saved = whole;
    std::vector<std::uint16_t>& halves = saved[attempt % 2].data;
    // The sealed tokens: a hidden bit, a mark, or a whole number.
    std::size_t at = 128 * 4 + random() % (128 * 256);
    if (attempt % 3 == 1) at = at / 64 * 64 + random() % 4;
    halves[at] = attempt % 3 == 2 ? detail::to_float16(9) : halves[at] ^ 1;
    const std::vector<float> given = numbers_in(saved);
    const std::vector<float> taken = numbers_in(cache, restore(cache, saved));
    for (std::size_t i = 0; i < given.size(); ++i)
      ASSERT_NEAR(taken[i], given[i], 0.002 + 0.016 * std::abs(given[i])) << attempt;
  }
}

TEST(Rows, RowsOfUnknownOriginKeepEightBitsThroughEveryLaterTrip) {
  const Cache cache({.layers = {layer_of(Format::kInt4)}});
  const Saved plain = save(cache, filled(cache, 300), 0);
  Sequence sequence = restore(cache, plain, 0);
  const std::vector<float> first = numbers_in(cache, sequence);
  EXPECT_LT(relative_error(first, numbers_in(plain)), 0.01);
  for (int trip = 0; trip < 5; ++trip) sequence = restore(cache, save(cache, sequence));
  EXPECT_LT(relative_error(numbers_in(cache, sequence), first), 5e-4);
  Step step(1, 3, layer_of(Format::kInt4));
  const std::vector<double> expected = expected_output(sequence, layer_of(Format::kInt4), step);
  EXPECT_LT(relative_error(step.attend(sequence), expected), 0.02);
}

TEST(Rows, ACacheOfAnotherFormatRoundsNothingAgain) {
  const Cache from({.layers = {layer_of(Format::kInt4)}});
  const Saved saved = save(from, filled(from, 260 + 20));
  for (const Format format : {Format::kInt8, Format::kInt2}) {
    const Cache to({.layers = {layer_of(format)}});
    EXPECT_LT(relative_error(numbers_in(to, restore(to, saved)), numbers_in(saved)), 0.01);
  }
}

}  // namespace
}  // namespace tightkv::test
