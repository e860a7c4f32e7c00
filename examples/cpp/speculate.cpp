// Reads a prompt, forks it, tries four draft tokens and keeps one.
#include <tightkv/tightkv.h>

#include <cstdlib>
#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr int kHeads = 4;
constexpr int kDim = 64;

/// Stands in for a model's layer, with one random array as its queries, keys and values.
void forward(tightkv::Sequence& sequence, int tokens) {
  static std::mt19937 random;
  std::normal_distribution<float> normal;
  std::vector<float> x(static_cast<std::size_t>(tokens) * kHeads * kDim);
  for (float& value : x) value = normal(random);
  std::vector<float> y(x.size());

  constexpr auto kType = tightkv::DType::kFloat32;
  const auto in = tightkv::Tensor::contiguous(x.data(), kType, tokens, kHeads, kDim);
  const auto out = tightkv::MutableTensor::contiguous(y.data(), kType, tokens, kHeads, kDim);
  sequence.attend(0, in, in, in, out);
}

}  // namespace

int main() try {
  const tightkv::Cache cache(
      {.layers = {{.kv_heads = kHeads, .head_dim = kDim, .format = tightkv::Format::kInt4}}});
  tightkv::Sequence prompt = cache.sequence();
  forward(prompt, 1000);

  tightkv::Sequence answer = prompt.fork();
  forward(answer, 4);
  answer.rollback(3);

  std::cout << prompt.length() << " and " << answer.length() << " tokens in " << cache.stats().bytes
            << " bytes, on " << tightkv::isa() << '\n';
  return answer.length() == 1001 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << "tightkv: " << error.what() << '\n';
  return EXIT_FAILURE;
}
