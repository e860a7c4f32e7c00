// Attention in popular shapes, as a share of one x86 core's peak rate of byte products. The
// peak is that of a loop with nothing else in it, timed in turns with the attention.
//
//   c++ -std=c++20 -O2 peak.cpp $(pkg-config --cflags --libs tightkv) && ./a.out int4
#include <array>
#include <cstdio>
#include <deque>
#include <string>

#include "random_layer.h"

namespace {

constexpr int kTokens = 16'384;
constexpr int kBytesInTurn = 192 << 20;  // Of float16. A lone query meets so many layers in turn.
constexpr int kRounds = 15;
constexpr int kRepeats = 2'000'000;

// Twelve sums that do not wait for each other.
#define REPEAT_TWELVE(instructions)                                                          \
  for (int i = 0; i < kRepeats; ++i)                                                         \
  asm volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" instructions "\n.endr" ::                \
                   : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", \
                     "xmm9", "xmm10", "xmm11", "xmm14")

/// Multiplications a second. Without VNNI, 8-bit codes take one more instruction to widen.
double peak_rate(bool vnni, bool eight_bits) {
  const double seconds = seconds_for([&] {
    if (vnni) {
      REPEAT_TWELVE("vpdpbusd %%zmm15, %%zmm15, %%zmm\\n");
    } else if (eight_bits) {
      REPEAT_TWELVE(
          "vpmaddubsw %%ymm15, %%ymm15, %%ymm14; vpmaddwd %%ymm15, %%ymm14, %%ymm14;"
          "vpaddd %%ymm14, %%ymm\\n, %%ymm\\n");
    } else {
      REPEAT_TWELVE("vpmaddubsw %%ymm15, %%ymm15, %%ymm14; vpaddw %%ymm14, %%ymm\\n, %%ymm\\n");
    }
    asm volatile("vzeroupper");
  });
  return 12.0 * kRepeats * (vnni ? 64 : 32) / seconds;
}

double share_of_peak(const Shape& shape, int queries, bool vnni) {
  std::deque<RandomLayer> layers;
  const tightkv::LayerOptions& layer = shape.layer;
  const int bytes =
      2 * kTokens * layer.kv_heads * (layer.head_dim + layer.value_dim.value_or(layer.head_dim));
  for (int i = 0; i < (queries == 1 ? kBytesInTurn / bytes : 1); ++i)
    layers.emplace_back(tightkv::CacheOptions{.layers = {layer}, .threads = 1}, shape.heads,
                        kTokens, queries);
  const double products = layers.front().products() * static_cast<double>(layers.size());
  std::vector<double> shares(kRounds);
  for (double& share : shares) {
    const double peak = peak_rate(vnni, layer.format == tightkv::Format::kInt8);
    share = products / peak / seconds_for([&] {
              for (RandomLayer& each : layers) each.attend();
            });
  }
  return median(shares);
}

}  // namespace

int main(int count, char** arguments) {
  const std::string isa(tightkv::isa());
  if (isa != "avx512_vnni" && isa != "avx2") {
    std::fprintf(stderr, "no peak is known for %s; set TIGHTKV_ISA to avx2\n", isa.c_str());
    return 1;
  }
  const char* name = count > 1 ? arguments[1] : "int4";
  const tightkv::Format format = tightkv::parse_format(name);
  std::printf("%s, %s: a peak of %.0f billion products a second\n%-12s", isa.c_str(), name,
              peak_rate(isa != "avx2", format == tightkv::Format::kInt8) / 1e9, "Queries");
  constexpr std::array kQueries{1, 2, 3, 8, 63};
  for (const int queries : kQueries) std::printf("%6d", queries);
  for (Shape shape : popular_shapes()) {
    shape.layer.format = format;
    std::printf("\n%-12s", shape.name);
    for (const int queries : kQueries)
      std::printf("%5.0f%%", 100 * share_of_peak(shape, queries, isa != "avx2"));
  }
  std::puts("");
}
