#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tightkv/errors.h"
#include "tightkv/export.h"
#include "tightkv/options.h"
#include "tightkv/tensor.h"

namespace tightkv {

namespace detail {
struct CacheState;
struct SequenceState;
struct Access;
}  // namespace detail

struct AttendOptions {
  std::optional<float> scale{};          ///< By default 1 / sqrt(head_dim).
  std::optional<float> softcap{};        ///< A scaled logit z becomes softcap * tanh(z / softcap).
  std::span<const float> sink_logits{};  ///< [query heads]: logits that have no value.
  std::span<float> lse{};                ///< [tokens][query heads]: receives the log-sum-exp.
  bool causal = true;                    ///< If false, the call's own tokens all see each other.
  std::optional<int> threads{};          ///< For this call; by default the cache's count.
  /// A query sees only its own chunk of so many positions, counted from 0. That hides sinks too.
  std::optional<std::int64_t> chunk{};
};

/// What one head holds, oldest first.
struct Tokens {
  std::vector<std::int64_t> positions;
  std::vector<float> keys;    ///< [tokens][head_dim]
  std::vector<float> values;  ///< [tokens][value_dim]
};

/// [layer][head][token held, oldest first]. Higher scores stay. Layers with a window are ignored.
using Scores = std::vector<std::vector<std::vector<float>>>;

struct Stats {
  std::size_t bytes = 0;           ///< Held for live sequences; a shared page counts once.
  std::size_t reserved_bytes = 0;  ///< Address space that the pool has taken to hold them.
  std::size_t sequences = 0;
};

/// One stream of tokens. It may outlive its Cache. Different sequences may be used from different
/// threads at once; calls on the same one take turns.
class TIGHTKV_API Sequence {
 public:
  Sequence(Sequence&&) noexcept;
  Sequence& operator=(Sequence&&) noexcept;
  ~Sequence();

  /// Stores `k` and `v`, and attends causally. Query head j reads KV head j / (heads / kv_heads).
  void attend(int layer, const Tensor& q, const Tensor& k, const Tensor& v,
              const MutableTensor& out, const AttendOptions& options = {});

  /// Attends with queries that belong to the last tokens appended, and changes nothing. A model's
  /// layer that shares another's keys and values calls this with that layer's index.
  void attend(int layer, const Tensor& q, const MutableTensor& out,
              const AttendOptions& options = {}) const;

  void append(int layer, const Tensor& k, const Tensor& v);

  /// Tokens seen, kept or not: the next position.
  [[nodiscard]] std::int64_t length(int layer = 0) const;

  /// The tokens that the newest one can see.
  [[nodiscard]] Tokens read(int layer, int head) const;

  /// Writes the keys, the values or both of the positions from `start` on, which every head must
  /// hold. Their shape is [tokens, kv_heads, dim].
  void read_range(int layer, std::int64_t start, const std::optional<MutableTensor>& k,
                  const std::optional<MutableTensor>& v) const;

  /// An independent sequence that shares this one's pages.
  [[nodiscard]] Sequence fork() const;

  /// Cuts every longer layer to `length`. A layer with a window can go back 64 tokens from the
  /// greatest length that it has had, and may refuse to go further.
  void truncate(std::int64_t length);

  /// Truncates to `tokens` below the longest layer.
  void rollback(std::int64_t tokens);

  /// Drops positions `start` to `stop - 1` in every layer and head; evicted ones are no error. With
  /// `close_gap`, later tokens move down as if they had been stored at their new positions, and the
  /// length falls. That needs `rope` on every layer, if only `Rope::none()`.
  void remove(std::int64_t start, std::int64_t stop, bool close_gap = false);

  /// Keeps only these positions in one head, and frees the rest.
  void retain(int layer, int head, std::span<const std::int64_t> positions);

  /// Keeps a fraction of the tokens held, by the policy's scores or by the caller's.
  void evict(double keep, std::optional<Share> share = {});
  void evict(double keep, const Scores& scores, std::optional<Share> share = {});

  /// Sets the positions, present or future, that neither `evict` nor a budget drops.
  void protect(std::span<const std::int64_t> positions);

  /// The policy's score for each token that one head holds, oldest first.
  [[nodiscard]] std::vector<float> scores(int layer, int head) const;

  /// Writes a snapshot, with any `extra` bytes of the caller's. Whatever happens meanwhile, `path`
  /// holds either its old contents or the whole snapshot.
  void save(const std::filesystem::path& path, std::span<const std::byte> extra = {}) const;
  [[nodiscard]] std::vector<std::byte> to_bytes(std::span<const std::byte> extra = {}) const;

  /// Frees the pages now. Any later call but `close` throws.
  void close() noexcept;

 private:
  friend struct detail::Access;
  explicit Sequence(std::unique_ptr<detail::SequenceState> state);

  std::unique_ptr<detail::SequenceState> state_;
};

/// A pool of pages, and the settings that its sequences share. A copy refers to the same cache.
class TIGHTKV_API Cache {
 public:
  explicit Cache(const CacheOptions& options);

  [[nodiscard]] Sequence sequence() const;

  /// `Sequence::attend` for several sequences, whose tokens are concatenated, `lengths[i]` each.
  void attend(int layer, std::span<Sequence* const> sequences, const Tensor& q, const Tensor& k,
              const Tensor& v, std::span<const std::int64_t> lengths, const MutableTensor& out,
              const AttendOptions& options = {}) const;

  /// A sequence that goes on exactly as the saved one would. Throws SnapshotError.
  [[nodiscard]] Sequence load(const std::filesystem::path& path,
                              std::vector<std::byte>* extra = nullptr) const;
  [[nodiscard]] Sequence from_bytes(std::span<const std::byte> snapshot,
                                    std::vector<std::byte>* extra = nullptr) const;

  [[nodiscard]] Stats stats() const;

  /// The options given, with every layer's defaults filled in.
  [[nodiscard]] const CacheOptions& options() const;

 private:
  friend struct detail::Access;

  std::shared_ptr<detail::CacheState> state_;
};

/// The settings of the cache that saved a snapshot, as a JSON object. Reads only the header.
TIGHTKV_API std::string snapshot_settings(const std::filesystem::path& path);

}  // namespace tightkv
