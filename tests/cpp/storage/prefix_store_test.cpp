#include <gtest/gtest.h>

#include <memory>
#include <mutex>
#include <numeric>

#include "reference.h"
#include "storage/prefix/store.h"
#include "storage/prefix/time_limit.h"
#include "storage/temporary_folder.h"
#include "tightkv/c_api.h"

namespace tightkv::test {
namespace {

using Ids = std::vector<std::int64_t>;

const LayerOptions kLayer{.kv_heads = 1, .head_dim = 8, .format = Format::kExact, .sinks = 0};

/// A page of token ids for each number given, and one id more.
Ids pages(std::initializer_list<int> numbers) {
  Ids ids;
  for (const int number : numbers) {
    ids.resize(ids.size() + 64);
    std::iota(ids.end() - 64, ids.end(), 64 * number);
  }
  ids.push_back(0);
  return ids;
}

Sequence computed(const Cache& cache, const Ids& ids) {
  Sequence sequence = cache.sequence();
  Step(ids[0], static_cast<int>(ids.size()) - 1, kLayer).attend(sequence);
  return sequence;
}

class ConstantHash : public testing::Test {
 protected:
  detail::Store store_with(const PrefixStoreOptions& options) {
    return {cache, options, [](std::span<const std::byte>) { return detail::Digest{}; }};
  }

  static constexpr auto kPrefix = detail::Store::Match::kPrefix;
  const Cache cache{{.layers = {kLayer}, .identity = "test"}};
};

TEST_F(ConstantHash, OnlyTheTokensDecideInMemory) {
  detail::Store store = store_with({});
  const Sequence ab = computed(cache, pages({0, 1}));
  const Sequence c = computed(cache, pages({2}));
  store.put(kPrefix, pages({0, 1}), ab, "");
  store.put(kPrefix, pages({2}), c, "");
  EXPECT_EQ(store.get(kPrefix, pages({1}), "").length(), 0);
  EXPECT_EQ(store.get(kPrefix, pages({0, 1}), "salt").length(), 0);
  EXPECT_EQ(contents(cache, store.get(kPrefix, pages({2, 1}), "")), contents(cache, c));
  EXPECT_EQ(contents(cache, store.get(kPrefix, pages({0, 1}), "")), contents(cache, ab));
}

TEST_F(ConstantHash, OnlyTheTokensDecideInADirectory) {
  const TemporaryFolder folder;
  int warnings = 0;
  detail::Store store = store_with({.directory = folder.path,
                                    .timeout = std::chrono::minutes(1),
                                    .warn = [&](std::string_view) { ++warnings; }});
  const Sequence c = computed(cache, pages({2}));
  store.put(kPrefix, pages({2}), c, "");
  EXPECT_EQ(contents(cache, store.get(kPrefix, pages({2, 2}), "")), contents(cache, c));
  store.put(kPrefix, pages({2}), c, "");
  EXPECT_EQ(store.get(kPrefix, pages({1}), "").length(), 0);
  store.put(kPrefix, pages({2}), c, "");
  EXPECT_EQ(store.get(kPrefix, pages({2}), "salt").length(), 0);
  EXPECT_EQ(warnings, 3);
}

TEST(PrefixStore, SharesTheSequencesOwnPages) {
  const Cache cache(
      {.layers = {kLayer}, .policy = Policy{.name = "keydiff"}});  // It has no scores.
  PrefixStore store(cache);
  const Sequence sequence = computed(cache, pages({0, 1, 2}));
  const std::size_t bytes = cache.stats().bytes;
  EXPECT_EQ(store.put(pages({0, 1, 2}), sequence), 192);
  const Sequence hit = store.get(pages({0, 1, 5}));
  EXPECT_EQ(hit.length(), 128);
  EXPECT_EQ(cache.stats().bytes, bytes);
}

TEST(TimeLimit, GivesUpOnStalledWorkAndStartsNoMoreMeanwhile) {
  detail::TimeLimit limit("the mount", std::chrono::milliseconds(10));
  const auto gate = std::make_shared<std::mutex>();
  const std::lock_guard closed(*gate);
  EXPECT_THROW(limit.run([gate] { const std::lock_guard passing(*gate); }), std::runtime_error);
  bool started = false;
  EXPECT_THROW(limit.run([&] { started = true; }), std::runtime_error);
  EXPECT_FALSE(started);
}

class CStorage : public testing::Test {
 protected:
  void SetUp() override {
    tkv_layer_options layer = TKV_LAYER_OPTIONS_INIT;
    layer.kv_heads = 1;
    layer.head_dim = 8;
    tkv_cache_options options = TKV_CACHE_OPTIONS_INIT;
    options.layers = &layer;
    options.layer_count = 1;
    options.identity = "test";
    ASSERT_EQ(tkv_cache_create(&options, &cache), TKV_OK);
    ASSERT_EQ(tkv_sequence_create(cache, &sequence), TKV_OK);
    const Array tokens = Array::normal(0, std::ssize(ids), 1, 8);
    const tkv_tensor tensor = tkv_contiguous(tokens.data.data(), TKV_FLOAT32, tokens.tokens, 1, 8);
    ASSERT_EQ(tkv_sequence_append(sequence, 0, &tensor, &tensor), TKV_OK);
  }

  void TearDown() override {
    tkv_sequence_destroy(sequence);
    tkv_cache_destroy(cache);
  }

  /// The length of `found`, which it frees.
  std::int64_t take_length() {
    std::int64_t length = -1;
    EXPECT_EQ(tkv_sequence_length(found, 0, &length), TKV_OK);
    tkv_sequence_destroy(std::exchange(found, nullptr));
    return length;
  }

  const TemporaryFolder folder;
  const std::string path = (folder.path / "a").string();
  const Ids ids = pages({0, 1});
  tkv_cache* cache = nullptr;
  tkv_sequence* sequence = nullptr;
  tkv_sequence* found = nullptr;
};

TEST_F(CStorage, SavesAndLoads) {
  EXPECT_EQ(tkv_cache_load(cache, path.c_str(), &found), TKV_SYSTEM_ERROR);
  EXPECT_EQ(tkv_sequence_save(sequence, nullptr), TKV_INVALID_ARGUMENT);
  ASSERT_EQ(tkv_sequence_save(sequence, path.c_str()), TKV_OK);
  ASSERT_EQ(tkv_cache_load(cache, path.c_str(), &found), TKV_OK);
  EXPECT_EQ(take_length(), 129);

  void* bytes = nullptr;
  std::size_t size = 0;
  ASSERT_EQ(tkv_sequence_to_bytes(sequence, &bytes, &size), TKV_OK);
  EXPECT_EQ(tkv_cache_from_bytes(cache, bytes, size - 1, &found), TKV_BAD_SNAPSHOT);
  EXPECT_EQ(found, nullptr);
  EXPECT_EQ(tkv_cache_from_bytes(cache, bytes, size, &found), TKV_OK);
  tkv_bytes_free(bytes);
  EXPECT_EQ(take_length(), 129);
}

TEST_F(CStorage, StoresPrefixesInADirectory) {
  tkv_prefix_store_options options = TKV_PREFIX_STORE_OPTIONS_INIT;
  options.directory = path.c_str();
  options.timeout = 60;
  tkv_prefix_store* store = nullptr;
  ASSERT_EQ(tkv_prefix_store_create(cache, &options, &store), TKV_OK);
  std::int64_t tokens = 0;
  EXPECT_EQ(tkv_prefix_store_put(store, ids.data(), 129, nullptr, sequence, &tokens), TKV_OK);
  EXPECT_EQ(tokens, 68);
  EXPECT_EQ(tkv_prefix_store_put_whole(store, ids.data(), 129, "s", sequence, nullptr), TKV_OK);
  EXPECT_EQ(tkv_prefix_store_get(store, ids.data(), 129, nullptr, &found), TKV_OK);
  EXPECT_EQ(take_length(), 68);

  EXPECT_EQ(tkv_prefix_store_pin(store, ids.data(), 129, "s", nullptr), TKV_OK);
  EXPECT_EQ(tkv_prefix_store_clear(store), TKV_OK);
  EXPECT_EQ(tkv_prefix_store_get_whole(store, ids.data(), 129, "s", &found), TKV_OK);
  EXPECT_EQ(take_length(), 129);
  EXPECT_EQ(tkv_prefix_store_unpin(store, ids.data(), 129, "s"), TKV_OK);
  EXPECT_EQ(tkv_prefix_store_clear(store), TKV_OK);

  tkv_prefix_stats stats = TKV_PREFIX_STATS_INIT;
  EXPECT_EQ(tkv_prefix_store_stats(store, &stats), TKV_OK);
  EXPECT_EQ(stats.hit_tokens, 68 + 129);
  EXPECT_EQ(stats.bytes, 0);
  tkv_prefix_store_destroy(store);
}

TEST_F(CStorage, PassesWarningsOn) {
  std::string warning;
  tkv_prefix_store_options options = TKV_PREFIX_STORE_OPTIONS_INIT;
  options.max_bytes = 1;
  options.warn = [](void* text, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  options.warn_context = &warning;
  tkv_prefix_store* store = nullptr;
  ASSERT_EQ(tkv_prefix_store_create(cache, &options, &store), TKV_OK);
  EXPECT_EQ(tkv_prefix_store_put(store, ids.data(), 129, nullptr, sequence, nullptr), TKV_OK);
  EXPECT_NE(warning.find("full"), std::string::npos);
  tkv_prefix_store_destroy(store);
}

}  // namespace
}  // namespace tightkv::test
