// The committed snapshots of version 1, and the caches that load them.
#pragma once

#include <array>
#include <filesystem>
#include <string>

#include "tightkv/tightkv.h"

namespace tightkv::test {

struct Version1 {
  const char* format;
  const char* policy;
  DType dtype;
  int head_dim;

  [[nodiscard]] std::filesystem::path file(const char* suffix = ".safetensors") const {
    return std::filesystem::path(TIGHTKV_TEST_DATA) / "snapshots/v1" /
           (std::string(format) + suffix);
  }

  [[nodiscard]] Cache cache() const {
    const LayerOptions thinned{.kv_heads = 1,
                               .head_dim = head_dim,
                               .value_dim = 24,
                               .format = parse_format(format),
                               .recent = 8,
                               .sinks = 2,
                               .rope = Rope{{1.0, 0.01}}};
    LayerOptions windowed = thinned;
    windowed.sinks = 0;
    windowed.window = 20;
    Policy scorer{.name = policy};
    if (scorer.name == "snapkv") scorer.parameters["window"] = 4;
    return Cache(
        {.layers = {thinned, windowed}, .dtype = dtype, .policy = scorer, .identity = "version 1"});
  }
};

inline constexpr std::array<Version1, 5> kVersion1{{
    {"exact", "tova", DType::kFloat32, 8},
    {"int8", "snapkv", DType::kFloat16, 32},
    {"int4", "echo", DType::kFloat16, 72},
    {"int3", "h2o", DType::kBFloat16, 40},
    {"int2", "expected_attention", DType::kFloat16, 8},
}};

}  // namespace tightkv::test
