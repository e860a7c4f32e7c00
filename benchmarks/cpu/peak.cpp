// Attention for a chunk of a prompt, as a share of one x86 core's peak rate of byte products. The
// peak is that of a loop with nothing else in it, timed in turns with the attention.
//
//   c++ -std=c++20 -O2 peak.cpp $(pkg-config --cflags --libs tightkv)
#include <cstdio>
#include <string>

#include "random_layer.h"

namespace {

constexpr int kTokens = 16'384;
constexpr int kQueries = 128;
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

}  // namespace

int main() {
  const std::string isa(tightkv::isa());
  if (isa != "avx512_vnni" && isa != "avx2") {
    std::fprintf(stderr, "no peak is known for %s; set TIGHTKV_ISA to avx2\n", isa.c_str());
    return 1;
  }
  for (const char* format : {"int8", "int4"}) {
    for (const int dim : {64, 128, 256}) {
      const tightkv::LayerOptions options{.kv_heads = RandomLayer::kKvHeads,
                                          .head_dim = dim,
                                          .format = tightkv::parse_format(format)};
      RandomLayer layer({.layers = {options}, .threads = 1}, kTokens, kQueries);
      const double products =
          2.0 * dim * RandomLayer::kHeads * kQueries * (kTokens - kQueries / 2.0);
      std::vector<double> peaks;
      std::vector<double> shares;
      for (int round = 0; round < kRounds; ++round) {
        peaks.push_back(peak_rate(isa != "avx2", options.format == tightkv::Format::kInt8));
        shares.push_back(products / seconds_for([&] { layer.attend(); }) / peaks.back());
      }
      std::printf("%s %s, head size %3d: %.0f%% of %.0f billion products a second\n", isa.c_str(),
                  format, dim, 100 * median(shares), median(peaks) / 1e9);
    }
  }
}
