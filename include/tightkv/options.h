#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tightkv/export.h"
#include "tightkv/tensor.h"

namespace tightkv {

/// How tokens older than `recent` are stored.
enum class Format : std::uint8_t { kExact, kInt8, kInt4, kInt3, kInt2 };

/// Who competes for the places that eviction leaves.
enum class Share : std::uint8_t {
  kHead,     ///< Each head alone.
  kLayer,    ///< The heads of a layer, each sure of a fifth of an even share (AdaKV).
  kModel,    ///< Every head of the model (KVzip).
  kPyramid,  ///< Each head alone, with more places in earlier layers (PyramidKV).
};

/// From the names that Python uses: "int4", "bfloat16", "layer".
TIGHTKV_API Format parse_format(std::string_view name);
TIGHTKV_API DType parse_dtype(std::string_view name);
TIGHTKV_API Share parse_share(std::string_view name);

/// The model's rotary embedding, over the first `2 * inv_freq.size()` channels.
struct Rope {
  std::vector<double> inv_freq{};  ///< Radians per position.
  bool interleaved = false;        ///< Channel 2i pairs with 2i + 1, not i with i + half.

  /// Declares that a layer has no rotary embedding. Leaving `rope` out only says nothing about it.
  static Rope none() { return {}; }
};

/// What scores tokens for eviction.
struct Policy {
  std::string name{};
  std::map<std::string, double> parameters{};
  std::optional<Share> share{};  ///< By default, what suits the policy.
  /// Eviction leaves up to so many tokens a head, at most 1,024, that stand for the evicted ones.
  /// They count as kept, and `read` does not return them.
  int summaries = 0;
};

struct LayerOptions {
  int kv_heads = 0;
  int head_dim = 0;                ///< 1 to 1,024.
  std::optional<int> value_dim{};  ///< By default `head_dim`.
  Format format = Format::kInt8;
  std::optional<Format> value_format{};  ///< By default `format`.
  std::int64_t recent = 128;             ///< The newest tokens stay exact, and are not evicted.
  std::optional<std::int64_t> sinks{};   ///< First tokens kept for good: 4, or 0 with a window.
  std::optional<std::int64_t> window{};  ///< Tokens that a query sees, its own included.
  std::optional<Rope> rope{};
  /// Latent attention (MLA). A value is the latent, which is stored once and is a part of the key
  /// too. So `k` has only the channels beside it, which RoPE turns, and a query has `head_dim`
  /// channels for those and then `value_dim` for the latent. The latent takes the finer of the two
  /// formats, and the other channels keep at least 8 bits.
  bool latent = false;
};

/// Where pages come from, in slabs of 2 MiB or more. Set both functions or neither.
struct Allocator {
  /// Returns memory aligned to 64 bytes, or null.
  void* (*allocate)(void* context, std::size_t bytes) = nullptr;
  void (*deallocate)(void* context, void* memory, std::size_t bytes) = nullptr;
  void* context = nullptr;
};

/// The embedder's own threads, used instead of OpenMP.
struct ParallelFor {
  using Task = void (*)(void* argument, std::size_t index);
  /// Calls `task(argument, i)` for every i below `count`, on any threads, and waits for them all.
  void (*run)(void* context, std::size_t count, Task task, void* argument) = nullptr;
  void* context = nullptr;
};

struct CacheOptions {
  std::vector<LayerOptions> layers{};
  DType dtype = DType::kFloat16;  ///< The type of exact tokens.
  /// By default "far_echo", or "keydiff" for tokens that came without queries. A cache that never
  /// evicts is faster with "keydiff", which tracks nothing.
  std::optional<Policy> policy{};
  std::optional<std::int64_t> budget{};  ///< Tokens per head, on average over unwindowed layers.
  bool shift_sinks = false;              ///< Attention places the sinks just before the window.
  std::optional<int> threads{};          ///< By default OpenMP's count, or every core.
  std::optional<std::size_t> max_bytes{};
  std::string identity{};  ///< Names the model.
  Allocator allocator{};
  ParallelFor parallel_for{};
  /// Values that get next to no weight are not read, and their page's anchor stands in.
  bool skip_values = false;
  /// Decoding reads only this share of a long context, above 0 and at most 1: the pages that the
  /// question, and a full pass now and then, have weighed most. Nothing is evicted.
  std::optional<double> working_set{};
  /// Pages outside the working set leave memory for a file in this folder, which is made if need
  /// be. The file has no name, and ends with the cache.
  std::string page_folder{};
};

}  // namespace tightkv
