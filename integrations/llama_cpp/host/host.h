#pragma once

#include <array>
#include <memory>
#include <span>

#include "host/functions.h"

namespace tightkv::llama::ggml {

/// The numbers that the running ggml gives to the operations that the plugin tells apart.
struct Ops {
  int none = 0;
  std::array<int, 4> views{};
  int permute = 0;
  int copy = 0;
  int get_rows = 0;
  int soft_max = 0;
  int mul_mat = 0;
  int rope = 0;
  int set_rows = 0;
  int attention = 0;
  int custom = 0;
};

/// The running ggml, found to agree with abi.h.
struct Host : Functions {
  /// Changes nothing in it. Throws UnknownHost.
  Host(const Functions& functions, Device* cpu_device);

  /// Room for tensors and their data.
  [[nodiscard]] std::shared_ptr<Context> context(std::size_t bytes) const;

  /// Computes a graph of one node on this thread, where the program's callbacks do not see it.
  /// Throws std::bad_alloc.
  void compute_alone(Context* context, Tensor* node) const;

  [[nodiscard]] bool is_view(const Tensor& tensor) const;
  [[nodiscard]] bool computes(const Tensor& node) const {
    return node.op != ops.none && !is_view(node);
  }
  [[nodiscard]] std::span<Tensor* const> nodes_of(Graph* graph) const;

  /// The graph that a piece is the first of, if it is. A piece lists its nodes where the whole
  /// does, and that list follows the whole's header.
  [[nodiscard]] Graph* graph_starting_with(std::span<Tensor* const> piece) const;

  Device* cpu;
  Layout layout;
  Ops ops;
  std::ptrdiff_t graph_header_bytes = 0;
};

int api_version_of(const Functions& functions, Device* device);

}  // namespace tightkv::llama::ggml
