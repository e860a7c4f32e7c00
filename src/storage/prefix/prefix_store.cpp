#include "tightkv/prefix_store.h"

#include "common/errors.h"
#include "storage/prefix/store.h"

namespace tightkv {

using Match = detail::Store::Match;

PrefixStore::PrefixStore(const Cache& cache, const PrefixStoreOptions& options)
    : store_(std::make_shared<detail::Store>(cache, options)) {}

detail::Store& PrefixStore::store() const {
  if (!store_) detail::refuse("the store has been moved from; use the one it was moved to");
  return *store_;
}

std::int64_t PrefixStore::put(TokenIds tokens, const Sequence& sequence, std::string_view salt) {
  return store().put(Match::kPrefix, tokens, sequence, salt);
}

Sequence PrefixStore::get(TokenIds tokens, std::string_view salt) {
  return store().get(Match::kPrefix, tokens, salt);
}

std::int64_t PrefixStore::put_whole(TokenIds tokens, const Sequence& sequence,
                                    std::string_view salt) {
  return store().put(Match::kWhole, tokens, sequence, salt);
}

Sequence PrefixStore::get_whole(TokenIds tokens, std::string_view salt) {
  return store().get(Match::kWhole, tokens, salt);
}

std::int64_t PrefixStore::pin(TokenIds tokens, std::string_view salt) {
  return store().pin(tokens, salt);
}

void PrefixStore::unpin(TokenIds tokens, std::string_view salt) { store().unpin(tokens, salt); }

void PrefixStore::clear() { store().clear(); }

PrefixStats PrefixStore::stats() const { return store().stats(); }

}  // namespace tightkv
