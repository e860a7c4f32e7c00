// The KVCache of Cactus, as of its revision 146f878. Later revisions keep the cache in the nodes of
// their graph instead, and have no such class to replace.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tightkv/cache.h"
#include "tightkv/export.h"

namespace tightkv::cactus {

enum class Precision : std::uint8_t { kInt8, kFloat16 };

struct Layer {
  int kv_heads = 0;  ///< With `head_dim`, 0 for a layer that holds no rows of its own.
  int head_dim = 0;
  std::optional<int> shares{};           ///< The layer whose rows it reads instead.
  std::optional<std::int64_t> window{};  ///< Overrides `Options::window`.
};

struct Options {
  std::vector<Layer> layers{};
  Precision precision = Precision::kInt8;
  std::int64_t window = 1024;  ///< The most rows held, sinks included; 0 for no limit.
  std::int64_t sinks = 4;
  std::optional<int> threads{};
  Allocator allocator{};
  ParallelFor parallel_for{};
};

/// One layer's keys, already rotated, and values: [rows, kv_heads, head_dim].
struct Rows {
  Tensor keys{};
  Tensor values{};
};

/// The layout of Cactus's own kernels.
struct Int8Rows {
  static constexpr int kGroup = 32;

  std::vector<std::int8_t> keys;  ///< [rows][kv_heads][head_dim]
  std::vector<std::int8_t> values;
  std::vector<float> key_scales;  ///< [rows][kv_heads][ceil(head_dim / 32)]
  std::vector<float> value_scales;
};

/// Behaves like Cactus's KVCache, but every layer counts for itself, and sliding moves no memory.
/// Bad input throws std::invalid_argument and changes nothing. A layer that shares another's rows
/// answers for that one. Use an object from one thread at a time.
class TIGHTKV_API KVCache {
 public:
  explicit KVCache(const Options& options);

  /// Attends over the rows held and the unquantized `step`, and stores nothing. Each query sees its
  /// own row, and what the cache would hold had the step's earlier rows been stored.
  void attend(int layer, const Tensor& q, const Rows& step, const MutableTensor& out,
              const AttendOptions& options = {}) const;

  /// Stores a step of `tokens` tokens. Each layer that holds rows gives either the new ones, or all
  /// those it holds followed by the new ones. The entries of other layers are ignored.
  void update_from_graph(std::span<const Rows> layers, std::int64_t tokens);

  /// Stores a chunk of any length in one layer.
  void update_from_npu(int layer, const Rows& chunk);

  /// Drops the tokens at positions [start, start + count) from every layer that still holds them.
  /// Later tokens keep their positions, so `tokens_seen` stays as it is.
  void remove_token_range(std::int64_t start, std::int64_t count);

  /// Keeps only the last `targets[layer]` rows of each layer, sinks not spared; 0 skips a layer.
  void compact_to_windows(std::span<const std::int64_t> targets);

  void reset();

  [[nodiscard]] std::int64_t rows_held(int layer) const;

  /// The position of the layer's next token.
  [[nodiscard]] std::int64_t tokens_seen(int layer) const;

  /// Those of the rows held, oldest first.
  [[nodiscard]] std::vector<std::int64_t> positions(int layer) const;

  /// Writes the rows held, oldest first, to arrays of [rows_held, kv_heads, head_dim].
  void read(int layer, const MutableTensor& keys, const MutableTensor& values) const;

  /// The rows held, in Cactus's number format. With int8 precision, those in compressed pages are
  /// rounded a second time here, so their error is larger than in Cactus's own cache.
  [[nodiscard]] Int8Rows export_int8(int layer) const;

  [[nodiscard]] Stats stats() const { return cache_.stats(); }

 private:
  /// Positions [first, second) that one of the core's layers has closed up, in order.
  using Gaps = std::vector<std::pair<std::int64_t, std::int64_t>>;

  [[nodiscard]] int store_of(int layer) const;
  void drop(std::span<const std::pair<std::int64_t, std::int64_t>> ranges);

  Cache cache_;
  Sequence sequence_;
  std::vector<std::optional<int>> stores_;  // For each layer, the core's layer that it reads.
  std::vector<bool> owners_;                // Whether it also writes to that one.
  std::vector<Gaps> gaps_;                  // For each of the core's layers.
};

}  // namespace tightkv::cactus
