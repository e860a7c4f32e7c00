// What stands behind the public PrefixStore.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

#include "storage/prefix/part_storage.h"

namespace tightkv::detail {

class Store {
 public:
  using TokenIds = PrefixStore::TokenIds;
  enum class Match : std::uint8_t { kPrefix, kWhole };

  Store(const Cache& cache, const PrefixStoreOptions& options, HashFunction hash = digest);

  std::int64_t put(Match match, TokenIds tokens, const Sequence& sequence, std::string_view salt);
  Sequence get(Match match, TokenIds tokens, std::string_view salt);
  std::int64_t pin(TokenIds tokens, std::string_view salt);
  void unpin(TokenIds tokens, std::string_view salt);
  void clear();
  PrefixStats stats();

 private:
  [[nodiscard]] StoreCall begin_call(TokenIds tokens, std::string_view salt) const;
  [[nodiscard]] HitPlan plan_for(Match match, const std::set<Part>& present,
                                 std::int64_t length) const;
  std::int64_t add_missing(StoreCall& call, Match match, const Sequence& sequence);
  void load_parts(StoreCall& call, std::span<const Part> parts, LoadedParts& loaded);
  void report(const StoreCall& call) const;

  const std::shared_ptr<CacheState> cache_;
  const PrefixStoreOptions options_;
  const Steps steps_;
  const HashFunction hash_;
  Roots roots_{};
  std::unique_ptr<PartStorage> storage_;
  std::atomic<std::size_t> hits_{0};
  std::atomic<std::size_t> misses_{0};
  std::atomic<std::size_t> hit_tokens_{0};
};

}  // namespace tightkv::detail
