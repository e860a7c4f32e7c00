// Arithmetic, through the public interface where it can be seen there.
#include "kernels/kernels.h"

#include <gtest/gtest.h>

#include "reference.h"

namespace tightkv::test {
namespace {

TEST(Kernels, TokensReadBackWithinTheUsualError) {
  for (const auto [format, usual_error] : kFormatCases) {
    for (const int dim : {1, 33, 64, 96, 128}) {
      const Cache cache(
          {.layers = {{.kv_heads = 1, .head_dim = dim, .format = format, .recent = 0}}});
      Sequence sequence = cache.sequence();
      const Array tokens = Array::normal(dim, 140, 1, dim);
      sequence.append(0, tokens.in(), tokens.in());
      const Tokens read = sequence.read(0, 0);
      EXPECT_LE(relative_error(read.keys, tokens.data), usual_error) << dim;
      EXPECT_EQ(read.keys, read.values) << dim;
    }
  }
}

void round_to_sixteenths(Array& array) {
  for (float& value : array.data) value = std::round(16 * value) / 16;
}

TEST(Kernels, AttentionMatchesFloat64) {
  constexpr std::array kDims{24, 64, 96, 128};
  constexpr std::array kTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
  for (unsigned trial = 0; trial < 30; ++trial) {
    SCOPED_TRACE(trial);
    LayerOptions layer{.kv_heads = 1,
                       .head_dim = kDims[trial % 4],
                       .value_dim = kDims[trial / 4 % 4],
                       .format = kFormatCases[trial % 5].format,
                       .value_format = kFormatCases[(trial + trial / 20) % 5].format,
                       .recent = trial % 2 * 30,
                       .sinks = 2};
    if (trial % 6 == 5) layer.window = 150;
    const Cache cache({.layers = {layer}, .dtype = kTypes[trial % 3]});
    Sequence sequence = cache.sequence();
    Step(trial, 230, layer).attend(sequence);
    const bool exact = layer.format == Format::kExact && layer.value_format == Format::kExact;
    for (const int tokens : {1, 17, 2}) {
      Step step(100 * trial + tokens, tokens, layer, static_cast<int>(trial % 7) + 1);
      // The reference takes the new tokens as they are given, so they must survive being stored.
      round_to_sixteenths(step.k);
      round_to_sixteenths(step.v);
      const std::vector<double> expected = expected_output(sequence, layer, step);
      EXPECT_LE(relative_error(step.attend(sequence), expected), exact ? 1e-5 : 0.02);
      if (tokens == 17) sequence.evict(0.5);
    }
  }
}

TEST(Kernels, LatentAttentionMatchesFloat64) {
  for (const auto [format, usual_error] : kFormatCases) {
    const LayerOptions layer{.kv_heads = 1,
                             .head_dim = 24,
                             .value_dim = 96,
                             .format = format,
                             .recent = 20,
                             .latent = true};
    Sequence sequence = Cache({.layers = {layer}}).sequence();
    Step(0, 300, layer).attend(sequence);
    for (const int tokens : {1, 8}) {  // Strips, and then panels.
      Step step(tokens, tokens, layer, 4);
      round_to_sixteenths(step.k);
      round_to_sixteenths(step.v);
      const std::vector<double> expected = expected_output(sequence, layer, step);
      EXPECT_LE(relative_error(step.attend(sequence), expected),
                format == Format::kExact ? 1e-5 : 0.02);
    }
  }
}

TEST(Kernels, HeadsOfAnySizeDoNotLeakIntoEachOther) {
  int trial = 0;
  for (const int dim : {1, 33, 80, 96, 100, 112, 192, 256, 512}) {
    const auto [format, usual_error] = kFormatCases[trial++ % 5];
    const int value_dim = dim == 192 ? 128 : dim;
    const LayerOptions layer{
        .kv_heads = 2, .head_dim = dim, .value_dim = value_dim, .format = format, .recent = 0};
    Sequence sequence = Cache({.layers = {layer}}).sequence();
    Array k(70, 2, dim);
    Array v(70, 2, value_dim);
    for (Array* array : {&k, &v}) {
      for (int row = 0; row < 140; ++row) {
        std::fill_n(array->row(row / 2, row % 2), array->dim, row % 2 == 0 ? 1.0F : 1000.0F);
      }
    }
    sequence.append(0, k.in(), v.in());
    Array out(1, 2, value_dim);
    sequence.attend(0, Array(1, 2, dim).in(), out.out());
    for (int head = 0; head < 2; ++head) {
      const std::vector<float> row(out.row(0, head), out.row(0, head) + value_dim);
      EXPECT_LE(relative_error(row, std::vector<float>(value_dim, *v.row(0, head))), usual_error)
          << dim;
    }
  }
}

/// Codes and coefficients all at the ends of their ranges, where pairwise products saturate.
TEST(Kernels, ExtremeCodesDoNotSaturate) {
  for (const auto [format, usual_error] : kFormatCases) {
    const LayerOptions layer{
        .kv_heads = 1, .head_dim = 64, .format = format, .recent = 0, .sinks = 0};
    const Cache cache({.layers = {layer}});
    Sequence sequence = cache.sequence();
    // A single channel rotates to equal magnitudes in all of them.
    Array tokens(64, 1, 64);
    for (int t = 0; t < 64; ++t) tokens.row(t, 0)[0] = t % 2 == 0 ? 2.0F : -2.0F;
    sequence.append(0, tokens.in(), tokens.in());
    for (const float sign : {1.0F, -1.0F}) {
      Array q(1, 1, 64);
      Array out(1, 1, 64);
      q.data[0] = 2 * sign;
      sequence.attend(0, q.in(), out.out());
      EXPECT_NEAR(out.data[0], 2 * std::tanh(sign / 2), 0.02);
    }
  }
}

TEST(Kernels, EveryFloat16ConvertsExactlyAndTiesGoToEven) {
  const detail::Kernels& kernels = detail::active_kernels();
  std::array<std::uint16_t, 32> halves{};
  std::array<std::uint16_t, 32> back{};
  std::array<float, 32> floats{};
  const auto store = [&] {
    kernels.store_row(floats.data(), 32, reinterpret_cast<std::byte*>(back.data()), DType::kFloat16,
                      1);
  };
  for (int first = 0; first < 0x7c00; first += 32) {
    for (int i = 0; i < 32; ++i) halves[i] = first + i;
    kernels.load_row(reinterpret_cast<std::byte*>(halves.data()), DType::kFloat16, 1, 32,
                     floats.data());
    store();
    ASSERT_EQ(back, halves);
    for (int i = 0; i < 32; ++i) {
      const int exponent = std::max(halves[i] >> 10, 1) - 25;
      const int mantissa = (halves[i] & 0x3ff) + (halves[i] >= 0x400 ? 0x400 : 0);
      ASSERT_EQ(floats[i], std::ldexp(mantissa, exponent));
      floats[i] = std::ldexp(static_cast<float>(mantissa) + 0.5F, exponent);
      halves[i] += halves[i] & 1;
    }
    store();
    ASSERT_EQ(back, halves);
  }
}

TEST(Kernels, EchoScoresAgreeBetweenSealedAndExactPages) {
  std::vector<std::vector<float>> scores;
  for (const Format format : {Format::kExact, Format::kInt8}) {
    const LayerOptions layer{
        .kv_heads = 1, .head_dim = 64, .format = format, .recent = 0, .rope = Rope{{1, 0.1}}};
    const Cache cache({.layers = {layer}, .policy = Policy{.name = "echo"}});
    Sequence sequence = cache.sequence();
    Step prompt(0, 200, layer);
    sequence.append(0, prompt.k.in(), prompt.v.in());
    Step(1, 9, layer, 3).attend(sequence);
    scores.push_back(sequence.scores(0, 0));
  }
  EXPECT_LT(relative_error(scores[1], scores[0]), 0.03);
}

}  // namespace
}  // namespace tightkv::test
