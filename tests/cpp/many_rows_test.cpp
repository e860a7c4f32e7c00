// The kernel for many query rows, on inputs that reach each of its paths.
#include <gtest/gtest.h>

#include <bit>

#include "reference.h"

namespace tightkv::test {
namespace {

/// 48 rows or more, which every instruction set takes in panels.
constexpr int kGroup = 4;
constexpr int kTokens = 12;

Sequence filled(const CacheOptions& options, const Step& history) {
  Sequence sequence = Cache(options).sequence();
  sequence.append(0, history.k.in(), history.v.in());
  return sequence;
}

double error_of(Sequence& sequence, const LayerOptions& layer, Step& step) {
  const std::vector<double> expected = expected_output(sequence, layer, step);
  return relative_error(step.attend(sequence), expected);
}

TEST(ManyRows, MatchFloat64InEveryFormatBeforeAndAfterEdits) {
  constexpr std::array kDims{32, 64, 96, 160};
  for (unsigned trial = 0; trial < 12; ++trial) {
    SCOPED_TRACE(trial);
    const LayerOptions layer{.kv_heads = 1,
                             .head_dim = kDims[trial % 4],
                             .value_dim = kDims[trial / 3],
                             .format = kFormatCases[trial % 5].format,
                             .value_format = kFormatCases[(trial + trial / 5 / 2 * 3) % 5].format,
                             .recent = 10,
                             .rope = Rope{{1, 0.1}}};
    Sequence sequence =
        filled({.layers = {layer}, .dtype = DType::kFloat32}, Step(trial, 400, layer));
    const double bound = trial == 0 || trial == 5 ? 1e-5 : 0.02;
    Step whole_vectors(100, kTokens, layer, kGroup);
    EXPECT_LT(error_of(sequence, layer, whole_vectors), bound);
    sequence.remove(90, 100, true);
    sequence.evict(0.7);
    Step ragged(101, 31, layer, 3);
    EXPECT_LT(error_of(sequence, layer, ragged), bound);
  }
}

/// Pages are taken newest first, so each one outweighs all that is summed or still waiting.
TEST(ManyRows, LogitsMayRiseFromPageToPage) {
  for (const int tokens : {1, kTokens}) {
    const LayerOptions layer{.kv_heads = 1, .head_dim = 32, .recent = 0, .sinks = 0};
    Step history(0, 20 * 64, layer);
    for (int t = 0; t < history.k.tokens; ++t) {
      const int pages_from_the_end = 20 - t / 64;
      history.k.row(t, 0)[0] += static_cast<float>(pages_from_the_end);
    }
    Sequence sequence = filled({.layers = {layer}}, history);
    Step step(1, tokens, layer, kGroup);
    for (int row = 0; row < tokens * kGroup; ++row)
      step.q.data[row * 32] = 2.0F * static_cast<float>(row % 4);
    EXPECT_LT(error_of(sequence, layer, step), 0.03);
  }
}

/// A single channel rotates to equal magnitudes in all of them, and equal weights to equal bytes.
TEST(ManyRows, ExtremeCodesDoNotSaturate) {
  for (const auto [format, usual_error] : kFormatCases) {
    const LayerOptions layer{
        .kv_heads = 1, .head_dim = 128, .format = format, .recent = 0, .sinks = 0};
    Step history(0, 256, layer);
    std::fill(history.k.data.begin(), history.k.data.end(), 0.0F);
    for (int t = 0; t < 256; ++t) history.k.row(t, 0)[0] = t % 4 < 2 ? 2.0F : -2.0F;
    history.v = history.k;
    const Sequence sequence = filled({.layers = {layer}}, history);
    for (const float size : {2.0F, -2.0F, 40.0F, -40.0F}) {
      Array q(1, 64, 128);
      Array out(1, 64, 128);
      for (int head = 0; head < 64; ++head) q.row(0, head)[0] = size;
      sequence.fork().attend(0, q.in(), out.out());
      EXPECT_NEAR(out.row(0, 63)[0], 2 * std::tanh(2 * size / std::sqrt(128.0)), 0.02) << size;
    }
  }
}

/// Rounds `array` to bfloat16, and returns those bits.
std::vector<std::uint16_t> shorten(Array& array) {
  std::vector<std::uint16_t> shorts;
  for (float& value : array.data) {
    shorts.push_back(std::bit_cast<std::uint32_t>(value) >> 16);
    value = std::bit_cast<float>(std::uint32_t{shorts.back()} << 16);
  }
  return shorts;
}

TEST(ManyRows, BFloat16LosesLittleMoreThanItsOutputMust) {
  const LayerOptions layer{.kv_heads = 1, .head_dim = 96, .format = Format::kExact};
  Sequence sequence = filled({.layers = {layer}, .dtype = DType::kBFloat16}, Step(0, 201, layer));
  Step step(1, kTokens, layer, kGroup);
  for (float& value : step.q.data) value *= 4;  // Rounding them again would then show.
  const std::vector<std::uint16_t> q = shorten(step.q);
  shorten(step.k);
  shorten(step.v);
  const std::vector<double> expected = expected_output(sequence, layer, step);
  const Tensor queries = Tensor::contiguous(q.data(), DType::kBFloat16, kTokens, kGroup, 96);

  sequence.fork().attend(0, queries, step.k.in(), step.v.in(), step.out.out());
  EXPECT_LT(relative_error(step.out.data, expected), 1e-5);

  std::vector<std::uint16_t> out(q.size());
  sequence.attend(0, queries, step.k.in(), step.v.in(),
                  MutableTensor::contiguous(out.data(), DType::kBFloat16, kTokens, kGroup, 96));
  for (std::size_t i = 0; i < out.size(); ++i)
    step.out.data[i] = std::bit_cast<float>(std::uint32_t{out[i]} << 16);
  EXPECT_LT(relative_error(step.out.data, expected), 0.003);
}

/// The work is divided as for so many threads, and done on this one.
CacheOptions divided(const LayerOptions& layer, int threads, bool skip_values) {
  const auto in_turn = [](void* /*context*/, std::size_t count, ParallelFor::Task task,
                          void* argument) {
    for (std::size_t i = 0; i < count; ++i) task(argument, i);
  };
  return {
      .layers = {layer}, .threads = threads, .parallel_for = {in_turn}, .skip_values = skip_values};
}

/// 70 pages, of which only the sinks and one in the middle draw attention.
Step peaked_history(const LayerOptions& layer) {
  Step history(0, 4 + 70 * 64, layer);
  for (int t = 0; t < history.k.tokens; ++t) {
    history.k.row(t, 0)[0] = t < 4 ? 11.0F : ((t - 4) / 64 == 30 ? 7.0F : 0.0F);
    history.v.row(t, 0)[1] += 30;
  }
  return history;
}

/// Enough for the first channel to be the logit.
Step peaked_step(const LayerOptions& layer, int tokens) {
  Step step(1, tokens, layer, kGroup);
  for (float& value : step.q.data) value *= 0.2F;
  for (int row = 0; row < tokens * kGroup; ++row) step.q.data[row * 32] = std::sqrt(32.0F);
  for (int t = 0; t < tokens; ++t) step.k.row(t, 0)[0] = 0;
  return step;
}

TEST(Skipping, KeepsThePagesThatMatterAndTheAnchorsOfTheRest) {
  const LayerOptions layer{.kv_heads = 1, .head_dim = 32, .recent = 0};
  const Step history = peaked_history(layer);
  for (const int threads : {1, 5}) {
    for (const int tokens : {1, kTokens}) {
      Sequence sequence = filled(divided(layer, threads, true), history);
      Sequence plain = filled(divided(layer, threads, false), history);
      Step step = peaked_step(layer, tokens);
      std::vector<float> lse(tokens * kGroup);
      std::vector<float> plain_lse(lse.size());
      const std::vector<float> expected = step.attend(plain, 0, {.lse = plain_lse});
      // The skipped pages have 1.4% of the weight, which their anchors must bring.
      const double error = relative_error(step.attend(sequence, 0, {.lse = lse}), expected);
      EXPECT_GT(error, 1e-5);
      EXPECT_LT(error, 1e-3);
      EXPECT_LT(relative_error(lse, plain_lse), 1e-5);
    }
  }
}

TEST(Skipping, ReadsEverythingWhenAttentionIsEven) {
  const LayerOptions layer{.kv_heads = 1, .head_dim = 32, .format = Format::kInt4};
  const Step history(0, 4500, layer);
  for (const int tokens : {1, kTokens}) {
    Sequence sequence = filled(divided(layer, 3, true), history);
    Sequence plain = filled(divided(layer, 3, false), history);
    Step step(1, tokens, layer, kGroup);
    const std::vector<float> expected = step.attend(plain);
    EXPECT_LT(relative_error(step.attend(sequence), expected), 0.005);  // One page is 0.1.
  }
}

}  // namespace
}  // namespace tightkv::test
