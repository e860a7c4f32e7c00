#include "storage/prefix/store.h"

#include <cstdio>
#include <limits>
#include <new>

#include "common/errors.h"
#include "storage/prefix/directory.h"
#include "storage/settings.h"
#include "system/process.h"

namespace tightkv::detail {
namespace {

constexpr std::chrono::hours kLongestTimeout(24);
constexpr std::size_t kPartsAtATime = 64;  // Of a hit whose pages leave memory.

/// Of how keys are made, and not of the snapshots under them. Raising it orphans every store.
constexpr char kKeyVersion = '1';

void check_options(const CacheOptions& cache, const PrefixStoreOptions& options) {
  if (!(options.timeout.count() > 0 && options.timeout < kLongestTimeout)) {
    refuse("timeout is ", options.timeout.count(), "; pass seconds, above 0 and below a day");
  }
  if (options.backend && !options.directory.empty()) {
    refuse("the store has both a directory and a backend; set one of them, or neither");
  }
  if ((options.backend || !options.directory.empty()) && cache.identity.empty()) {
    refuse("the cache's identity is empty, so a shared store could not tell its model from ",
           "another; give the cache an identity that names the model and its weights");
  }
}

void check_whole(const SequenceState& sequence, std::int64_t tokens) {
  for (std::size_t i = 0; i < sequence.layers.size(); ++i) {
    if (sequence.layers[i].length == tokens) continue;
    refuse("there are ", tokens, " token ids, but layer ", i, " has seen ",
           sequence.layers[i].length, " tokens; to store a sequence whole, pass all of its ids");
  }
}

template <class Known>
std::vector<Part> parts_not_in(std::vector<Part> parts, const Known& known) {
  std::erase_if(parts, [&](const Part& part) { return known.contains(part); });
  return parts;
}

Digest pin_name(const Prefix& prefix) { return prefix.key(Part::whole(prefix.length())); }

}  // namespace

Store::Store(const Cache& cache, const PrefixStoreOptions& options, HashFunction hash)
    : cache_(Access::state(cache)), options_(options), steps_(cache_->layers), hash_(hash) {
  check_options(cache_->options, options);
  std::shared_ptr<PrefixBackend> backend = options.backend;
  if (!options.directory.empty()) {
    backend = directory_backend(options.directory, options.max_bytes, options.timeout);
  }
  if (!backend) {
    storage_ = memory_storage();
    return;
  }
  const auto root_of = [&](const Settings& settings) {
    const std::string name = std::string(1, kKeyVersion).append(settings.portable_text());
    return hash_(std::as_bytes(std::span(name)));
  };
  roots_[kShared] = root_of(Settings::of_prefixes(cache_->options));
  roots_[kOwn] = root_of(Settings::of_store(cache_->options));
  storage_ = backend_storage(cache_, std::move(backend), options.timeout);
}

StoreCall Store::begin_call(TokenIds tokens, std::string_view salt) const {
  return {std::make_shared<const Prefix>(hash_, roots_, steps_, tokens, salt)};
}

HitPlan Store::plan_for(Match match, const std::set<Part>& present, std::int64_t length) const {
  if (match == Match::kPrefix) return longest_hit(steps_, present, length);
  return present.contains(Part::whole(length)) ? HitPlan{length, {Part::whole(length)}} : HitPlan{};
}

void Store::report(const StoreCall& call) const {
  if (call.trouble.empty()) return;
  const std::string text = message("prefix store: ", call.trouble);
  if (options_.warn) return options_.warn(text);
  std::fprintf(stderr, "tightkv: %s\n", text.c_str());
}

/// Stores what the storage lacks, and returns how many of the tokens can then be found.
std::int64_t Store::add_missing(StoreCall& call, Match match, const Sequence& sequence) {
  const LockedSequence locked(sequence);
  if (locked->cache != cache_) {
    refuse("the sequence belongs to another cache; pass one of the cache that the store has");
  }
  const std::int64_t length = call.prefix->length();
  std::vector<Part> offered;
  std::set<Part> present;
  if (match == Match::kPrefix) {
    offered = parts_on_offer(steps_, *locked, length);
    present = storage_->find(call, offered);
  } else {
    check_whole(*locked, length);
    if (length != 0) offered.push_back(Part::whole(length));
  }
  if (!call.trouble.empty()) return 0;
  const std::int64_t wanted = plan_for(match, {offered.begin(), offered.end()}, length).length;
  storage_->add(call, parts_not_in(offered, present), *locked, options_.max_bytes);
  try {
    storage_->touch(call, offered);
    storage_->trim(call, options_.max_bytes);
    const std::int64_t kept = plan_for(match, storage_->find(call, offered), length).length;
    if (kept < wanted) {
      call.complain(message("it is full, and kept ", kept, " of ", wanted, " tokens; raise its ",
                            "max_bytes from ", options_.max_bytes,
                            options_.backend ? ", give its server more memory" : "",
                            ", or unpin something"));
    }
    return kept;
  } catch (const std::bad_alloc&) {
    // The store has changed, so the call must not fail. It just cannot vouch for any token.
    storage_->trim(call, options_.max_bytes);
    return 0;
  }
}

std::int64_t Store::put(Match match, TokenIds tokens, const Sequence& sequence,
                        std::string_view salt) {
  StoreCall call = begin_call(tokens, salt);
  const std::int64_t stored = add_missing(call, match, sequence);
  report(call);
  return stored;
}

/// Where pages leave memory, a long hit is never all in it.
void Store::load_parts(StoreCall& call, std::span<const Part> parts, LoadedParts& loaded) {
  for (; cache_->runtime.pool.file() != nullptr && parts.size() > kPartsAtATime + kPartsAtATime / 2;
       parts = parts.subspan(kPartsAtATime)) {
    storage_->load(call, parts.first(kPartsAtATime), loaded);
    file_parts(cache_, parts.first(kPartsAtATime), loaded);
  }
  storage_->load(call, parts, loaded);
}

Sequence Store::get(Match match, TokenIds tokens, std::string_view salt) {
  StoreCall call = begin_call(tokens, salt);
  // The last token is left to be computed, since the caller needs its logits.
  const std::int64_t length = std::ssize(tokens) - (match == Match::kPrefix ? 1 : 0);
  std::set<Part> present =
      storage_->find(call, match == Match::kPrefix ? parts_to_look_for(steps_, length)
                                                   : std::vector{Part::whole(length)});
  LoadedParts loaded;
  HitPlan plan;
  // A part may be gone or damaged by the time it is loaded, and a shorter hit may need others.
  for (bool complete = false; !complete;) {
    plan = plan_for(match, present, length);
    load_parts(call, parts_not_in(plan.parts, loaded), loaded);
    const std::vector<Part> lost = parts_not_in(plan.parts, loaded);
    for (const Part& part : lost) present.erase(part);
    complete = lost.empty();
  }
  storage_->touch(call, plan.parts);
  const bool whole = match == Match::kWhole && plan.length != 0;
  Sequence sequence = sequence_from(
      cache_, whole ? loaded.begin()->second->contents() : join_parts(*cache_, plan, loaded));
  if (!whole) join_scores(Access::state(sequence), plan, loaded);
  if (cache_->runtime.pool.file() != nullptr && loaded.size() > kPartsAtATime) {
    loaded.clear();  // Their tables are a quarter as large as all that stays in memory.
    system::trim_malloc();
  }
  ++(plan.length != 0 ? hits_ : misses_);
  hit_tokens_ += plan.length;
  report(call);
  return sequence;
}

std::int64_t Store::pin(TokenIds tokens, std::string_view salt) {
  StoreCall call = begin_call(tokens, salt);
  const std::int64_t length = std::ssize(tokens);
  std::vector<Part> wanted = parts_to_look_for(steps_, length);
  wanted.push_back(Part::whole(length));
  const std::set<Part> present = storage_->find(call, wanted);
  HitPlan plan = plan_for(Match::kPrefix, present, length);
  if (present.contains(wanted.back())) {
    plan.length = length;
    plan.parts.push_back(wanted.back());
  }
  if (!plan.parts.empty()) storage_->pin(call, pin_name(*call.prefix), plan.parts);
  report(call);
  return call.trouble.empty() ? plan.length : 0;
}

void Store::unpin(TokenIds tokens, std::string_view salt) {
  StoreCall call = begin_call(tokens, salt);
  storage_->pin(call, pin_name(*call.prefix), {});
  storage_->trim(call, options_.max_bytes);
  report(call);
}

void Store::clear() {
  StoreCall call;
  storage_->trim(call, 0);
  report(call);
}

PrefixStats Store::stats() {
  StoreCall call;
  const std::size_t bytes = storage_->trim(call, std::numeric_limits<std::size_t>::max());
  report(call);
  return {hits_, misses_, hit_tokens_, bytes};
}

}  // namespace tightkv::detail
