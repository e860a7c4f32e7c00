// Times the append of one token to a full window, for a short window and a long one.
//
//   c++ -std=c++20 -O2 cactus_append.cpp $(pkg-config --cflags --libs tightkv)
#include <tightkv/cactus.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <random>
#include <vector>

namespace {

using tightkv::cactus::KVCache;

constexpr int kLayers = 4;
constexpr int kHeads = 8;
constexpr int kDim = 128;
constexpr int kSteps = 1024;  // Whole pages, so that each round pays for its share of sealing.
constexpr int kRounds = 15;

double microseconds_per_layer(KVCache& cache, const std::vector<float>& tokens) {
  const auto start = std::chrono::steady_clock::now();
  for (std::size_t step = 0; step < kSteps; ++step) {
    const auto row = tightkv::Tensor::contiguous(&tokens[step % 64 * kHeads * kDim],
                                                 tightkv::DType::kFloat32, 1, kHeads, kDim);
    std::array<tightkv::cactus::Rows, kLayers> layers;
    layers.fill({row, row});
    cache.update_from_graph(layers, 1);
  }
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  return time.count() / kSteps / kLayers;
}

}  // namespace

int main() {
  std::mt19937 random;
  std::normal_distribution<float> normal;
  std::vector<float> tokens(std::size_t{64} * kHeads * kDim);
  for (float& value : tokens) value = normal(random);

  const std::vector<tightkv::cactus::Layer> layers(kLayers, {.kv_heads = kHeads, .head_dim = kDim});
  std::array caches{KVCache({.layers = layers, .window = 256}),
                    KVCache({.layers = layers, .window = 4096})};
  for (KVCache& cache : caches) {
    while (cache.tokens_seen(0) <= 4096) microseconds_per_layer(cache, tokens);
  }
  std::array<std::array<double, kRounds>, 2> times{};
  for (int round = 0; round < kRounds; ++round) {
    for (int i = 0; i < 2; ++i) times[i][round] = microseconds_per_layer(caches[i], tokens);
  }
  for (auto& rounds : times) std::sort(rounds.begin(), rounds.end());
  const double short_window = times[0][kRounds / 2];
  const double long_window = times[1][kRounds / 2];
  std::printf("window 256: %.2f us; window 4,096: %.2f us; ratio %.2f\n", short_window, long_window,
              long_window / short_window);
}
