// All the ways in which one of llama.cpp's graphs depends on the world and changes it. A graph may
// be skipped only if every one of them is known.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "store/buffer_watch.h"

namespace tightkv::llama {

/// Layers in one buffer, which a batch writes to the same cells and attends through one mask.
struct CellGroup {
  BufferWatch* watch = nullptr;
  const ggml::Tensor* cells = nullptr;  // An input, with one for each token.
  const ggml::Tensor* keys = nullptr;   // The view of them that a layer attends to.
  const ggml::Tensor* mask = nullptr;   // An input.
  const ggml::Tensor* lists = nullptr;  // Of the cells that its columns stand for, if it has any.
  bool biased = false;
  std::size_t cache = 0;  // Groups of one cache, on several devices, have the same.
};

/// A node that writes a batch's keys or values.
struct RowWrite {
  ggml::Tensor* node;
  ggml::Tensor* tensor;
  std::size_t group;
  bool by_channel;  // As values are without flash attention: [streams][channels][cells].
};

/// A batch has as many tokens for each of its sequences, one sequence after another.
struct Recurrence {
  std::vector<ggml::Tensor*> tensors;  // A row of each is a state.
  std::vector<BufferWatch*> watches;
  const ggml::Tensor* sources =
      nullptr;  // An input: the states that go to `first` and those after.
  Cell first = 0;
  int sequences = 0;  // Any further sources are only moved.
  Cell zeroed = -1;   // Before they are read.
};

/// An input that has a share for each token.
struct TokenInput {
  enum Role : std::uint8_t { kIds, kPositions, kNumbers };

  const ggml::Tensor* tensor;
  Role role;
};

struct Anatomy {
  Anatomy(const ggml::Host& host, std::span<ggml::Tensor* const> whole);

  /// Whether it adds tokens to a cache that has a store, and all its effects are known.
  [[nodiscard]] bool storable() const { return store != nullptr && tokens != 0 && unknown.empty(); }

  /// Whether a node's result has a share for every token of the batch.
  [[nodiscard]] bool carries_tokens(const ggml::Tensor* node) const {
    return with_tokens.contains(node);
  }

  std::span<ggml::Tensor* const> nodes;
  detail::NamedStore* store = nullptr;
  std::vector<BufferWatch*> changed;         // The caches that it writes to in any way.
  std::vector<const ggml::Tensor*> changes;  // The nodes that do.
  std::string unknown;                       // An effect or an input that is not understood.

  int tokens = 0;  // 0 if it is no batch.
  std::vector<CellGroup> groups;
  std::size_t caches = 0;
  std::vector<RowWrite> writes;  // In the order of their tensors' names.
  Recurrence recurrence;

  std::vector<ggml::Tensor*> inputs;
  std::vector<TokenInput> token_inputs;    // Those that reach a cache.
  std::vector<const ggml::Tensor*> picks;  // Inputs that list the tokens whose outputs are wanted.
  std::vector<ggml::Tensor*> outputs;      // That are not empty.
  std::unordered_set<const ggml::Tensor*> with_tokens;
  bool in_host_memory = true;  // So the CPU can compute it all.
};

/// The node or leaf that a tensor is a view of, or the tensor itself.
ggml::Tensor* viewed(const ggml::Host& host, const ggml::Tensor* tensor);

/// Whether the tensor is a leaf that llama.cpp fills for each batch.
bool is_input(const ggml::Host& host, const ggml::Tensor& tensor);

}  // namespace tightkv::llama
