#include "graph/inputs.h"

#include <algorithm>
#include <string_view>
#include <vector>

namespace tightkv::llama {
namespace {

/// M-RoPE has so many positions for each token, of which the first is its place in the text.
constexpr std::size_t kPositionsOfMRope = 4;

struct Inputs {
  std::vector<std::int32_t> tokens;
  std::vector<std::int32_t> positions;
};

thread_local Inputs noted;

void copy_from(const ggml::Tensor* input, std::vector<std::int32_t>& to) {
  if (input == nullptr || input->type != ggml::kInt32 || input->data == nullptr) return;
  const auto* numbers = static_cast<const std::int32_t*>(input->data);
  to.assign(numbers, numbers + input->ne[0]);
}

}  // namespace

void note_inputs(const ggml::Host& host, std::span<ggml::Tensor* const> nodes) {
  // A graph may have branches for tokens and for embeddings, and compute only one.
  const auto is_marked = [](const ggml::Tensor* node) {
    return (node->flags & ggml::kMustBeComputed) != 0;
  };
  const bool skips = std::any_of(nodes.begin(), nodes.end(), is_marked);
  const ggml::Tensor* tokens = nullptr;
  const ggml::Tensor* positions = nullptr;
  bool starts_graph = false;
  for (const ggml::Tensor* node : nodes) {
    for (const ggml::Tensor* source : std::span(node->src).first(2)) {
      if (source == nullptr || source->op != host.ops.none || source->name[0] != 'i') continue;
      const std::string_view name = source->name.data();
      starts_graph = starts_graph || name == "inp_tokens" || name == "inp_embd";
      if (skips && !is_marked(node)) continue;
      if (name == "inp_tokens") tokens = source;
      if (name == "inp_pos") positions = source;
    }
  }
  if (starts_graph) {
    noted.tokens.clear();
    noted.positions.clear();
  }
  copy_from(tokens, noted.tokens);
  copy_from(positions, noted.positions);
}

Token input_token(std::size_t row, std::size_t rows) {
  const std::size_t positions = noted.positions.size();
  return {noted.tokens.size() == rows ? noted.tokens[row] : -1,
          positions == rows || positions == kPositionsOfMRope * rows ? noted.positions[row] : -1};
}

}  // namespace tightkv::llama
