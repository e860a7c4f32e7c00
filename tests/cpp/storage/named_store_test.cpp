#include <gtest/gtest.h>

#include <filesystem>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "storage/prefix/named/store.h"
#include "storage/sha256.h"

namespace tightkv::detail::named_test {
namespace {

constexpr std::size_t kStep = 12;

std::string hex_sha256(const std::string& text) {
  const auto halves = std::bit_cast<std::array<Digest, 2>>(sha256(std::as_bytes(std::span(text))));
  return to_hex(halves[0]) + to_hex(halves[1]);
}

TEST(Sha256, AgreesWithTheStandardOnEachSideOfABlocksEnd) {
  EXPECT_EQ(hex_sha256(std::string()),
            "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(hex_sha256(std::string(55, 'a')),
            "9f4390f8d30c2dd92ec9f095b65e2b9ae9b0a925a5258e241c9f1e910f734318");
  EXPECT_EQ(hex_sha256(std::string(56, 'a')),
            "b35439a4ac6f0948b6d6f9e3c6af0f5f590ce20f1bde7090ef7970686ec6738a");
  EXPECT_EQ(hex_sha256(std::string(64, 'a')),
            "ffe054fe7ae0cb6dc65c3af9b61d5209f439851db43d0ba5997337df154668eb");
  EXPECT_EQ(hex_sha256(std::string(200, 'a')),
            "c2a908d98f5df987ade41b5fce213067efbcc21ef2240212a41e54b5e7c28ae5");
}

class NamedStores : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder); }

  static NamedFolder::Warn never() {
    return [](std::string_view line) { ADD_FAILURE() << line; };
  }

  /// Of a text with so few letters that many share their starts.
  static std::vector<Name> random_names(std::mt19937& random) {
    std::vector<Name> names(1 + random() % kStep);
    Name last{};
    for (Name& name : names) name = last = digest_of(last, random() % 8 == 0 ? 1U : 0U);
    return names;
  }

  static NewEntry entry_of(const std::vector<Name>& names, EntryKind kind = EntryKind::kSealed) {
    const std::span bytes = std::as_bytes(std::span(names));
    return {kind, names, {{bytes.begin(), bytes.end()}}, "test"};
  }

  static void expect_own_bytes(const Match& match) {
    ASSERT_EQ(match.entry->blobs.size(), 1);
    const auto names = std::as_bytes(std::span(match.entry->names));
    EXPECT_TRUE(std::equal(match.entry->blobs[0].begin(), match.entry->blobs[0].end(),
                           names.begin(), names.end()));
  }

  const std::filesystem::path folder = std::filesystem::temp_directory_path() /
                                       ("tightkv-named-" + std::to_string(std::random_device()()));
};

TEST_F(NamedStores, ASearchFindsTheLongestSharedStart) {
  std::mt19937 random(1);
  NamedStore store(folder, never());
  std::vector<std::vector<Name>> stored;
  for (int step = 0; step < 200; ++step) {
    const std::vector<Name> names = random_names(random);
    std::size_t longest = 0;
    for (const std::vector<Name>& other : stored)
      longest = std::max(longest, shared_names(other, names));
    const Match match = store.find_step({}, names, 0);
    ASSERT_EQ(match.tokens, longest);
    if (longest != 0) expect_own_bytes(match);
    if (random() % 2 == 0) continue;
    store.put(entry_of(names, random() % 4 == 0 ? EntryKind::kRecent : EntryKind::kSealed));
    stored.push_back(names);
  }
}

TEST_F(NamedStores, ThreadsOfSeveralStoresGetOnlyRightEntries) {
  NamedStore first(folder, never());
  NamedStore second(folder, never());
  first.set_bound(10'000);
  second.set_bound(10'000);
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      NamedStore& store = seed % 2 == 0 ? first : second;
      const auto tail = std::make_shared<Tail>();
      for (int step = 0; step < 40; ++step) {
        const std::vector<Name> names = random_names(random);
        store.grow(tail);
        if (const Match match = store.find_step({}, names, 0); match.entry) expect_own_bytes(match);
        store.put(entry_of(names), {names.back(), Name{}});
        store.put_in_tail(tail, step, entry_of(names, EntryKind::kRecent), {names.back()});
        store.rest(tail, step - 1, names.back());
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  first.flush();
  second.flush();
  std::size_t bytes = 0;
  for (const system::FileStatus& file : system::list_files(folder)) bytes += file.size;
  EXPECT_LE(bytes, 10'000);
  EXPECT_GT(bytes, 0);
}

TEST_F(NamedStores, ATailIsWrittenOnlyAsItLastWas) {
  const std::vector<Name> early{digest_of(1)};
  const std::vector<Name> late{digest_of(2)};
  {
    NamedStore store(folder, never());
    const auto tail = std::make_shared<Tail>();
    NewEntry passing = entry_of(early, EntryKind::kRecent);
    passing.lasting = false;
    store.put_in_tail(tail, 0, passing, {});
    store.rest(tail, 0, {});
    ASSERT_EQ(store.find_step({}, early, 0).tokens, 1);
    store.put_in_tail(tail, 64, entry_of(late, EntryKind::kRecent), {});
    store.rest(tail, 64, {});
  }
  NamedStore store(folder, never());
  EXPECT_EQ(store.find_step({}, early, 0).tokens, 0);
  EXPECT_EQ(store.find_step({}, late, 0).tokens, 1);
}

TEST(NamedEntries, AnyDamageIsNoticed) {
  const Bytes whole =
      NewEntry{EntryKind::kSealed, {digest_of(1)}, {Bytes(50), Bytes(7)}, "test"}.serialized();
  EXPECT_EQ(NamedEntry(whole, EntryKind::kSealed).blobs.back().size(), 7);
  EXPECT_THROW(NamedEntry(whole, EntryKind::kRecord), SnapshotError);
  for (std::size_t at = 0; at < whole.size(); ++at) {
    Bytes changed = whole;
    changed[at] ^= std::byte{1};
    EXPECT_THROW(NamedEntry(changed, EntryKind::kSealed), SnapshotError) << at;
    changed.resize(at);
    EXPECT_THROW(NamedEntry(changed, EntryKind::kSealed), SnapshotError) << at;
  }
}

}  // namespace
}  // namespace tightkv::detail::named_test
