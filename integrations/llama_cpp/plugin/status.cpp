#include "plugin/status.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <utility>

#include "system/process.h"

namespace tightkv::llama {
namespace {

namespace system = detail::system;

/// The words of the record, which python/tightkv/_hosts.py reads. New ones go at the end.
enum Word : std::uint8_t {
  kProcess,
  kFormat,
  kValueFormat,
  kLayers,
  kTokens,
  kBytes,
  kFloat16Bytes,
  kReusedTokens,
  kWords
};

constexpr const char* kRecordName = "tightkv-status";

using Record = std::array<std::atomic<std::int64_t>, kWords>;

struct Registry {
  std::mutex mutex;
  std::vector<StatusEntry*> entries;
  std::int64_t from_stores = 0;
  std::array<Record*, 2> records{};  // For the user, and for the group.
  long process = -1;                 // A child of fork() needs a record of its own.
};

/// Never freed, as ggml may call the plugin while the program exits.
Registry& registry() {
  static auto* const one = new Registry;
  return *one;
}

std::atomic<int> caches_served{0};

}  // namespace

StatusEntry::StatusEntry() {
  const std::lock_guard lock(registry().mutex);
  registry().entries.push_back(this);
  publish();
}

StatusEntry::~StatusEntry() {
  const std::lock_guard lock(registry().mutex);
  std::erase(registry().entries, this);
  publish();
}

void StatusEntry::serve(std::vector<int> layers, const LayerOptions& settings) noexcept {
  const std::lock_guard lock(registry().mutex);
  layers_ = std::move(layers);
  format_ = settings.format;
  value_format_ = settings.value_format.value_or(format_);
  figures_ = {};
  publish();
}

void StatusEntry::update(const Figures& figures) noexcept {
  const std::lock_guard lock(registry().mutex);
  figures_ = figures;
  publish();
}

void StatusEntry::publish() noexcept {
  Registry& all = registry();
  std::array<std::int64_t, kWords> words{system::process_id()};
  int served = 0;
  for (const StatusEntry* entry : all.entries) {
    if (entry->layers_.empty()) continue;
    ++served;
    words[kFormat] = static_cast<std::int64_t>(entry->format_);
    words[kValueFormat] = static_cast<std::int64_t>(entry->value_format_);
    words[kLayers] += std::ssize(entry->layers_);
    words[kBytes] += entry->figures_.bytes;
    words[kFloat16Bytes] += entry->figures_.float16_bytes;
    // Caches that have a layer in common are of different contexts. The others hold the same
    // tokens.
    Figures sum;
    for (const StatusEntry* other : all.entries) {
      if (!std::binary_search(other->layers_.begin(), other->layers_.end(), entry->layers_.front()))
        continue;
      sum.tokens += other->figures_.tokens;
      sum.reused_tokens += other->figures_.reused_tokens;
    }
    words[kTokens] = std::max(words[kTokens], sum.tokens);
    words[kReusedTokens] = std::max(words[kReusedTokens], sum.reused_tokens);
  }
  words[kReusedTokens] += all.from_stores;
  caches_served = served;
  if (std::exchange(all.process, words[kProcess]) != words[kProcess]) {
    all.records = {static_cast<Record*>(system::publish(kRecordName, sizeof(Record))),
                   static_cast<Record*>(system::publish_to_group(kRecordName, sizeof(Record)))};
  }
  for (Record* record : all.records) {
    for (int word = 0; record != nullptr && word < kWords; ++word)
      (*record)[word].store(words[word], std::memory_order_relaxed);
  }
}

void count_reused(std::int64_t tokens) noexcept {
  const std::lock_guard lock(registry().mutex);
  registry().from_stores += tokens;
  StatusEntry::publish();
}

bool serves_any_cache() noexcept { return caches_served != 0; }

}  // namespace tightkv::llama
