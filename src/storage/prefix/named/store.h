// The prefix store, for an engine that sees a prompt a batch at a time and names its own tokens.
// A call costs the same however long the prompt and however large the store. Writing is left to a
// thread of the store's own.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <unordered_map>

#include "storage/prefix/named/folder.h"

namespace tightkv::detail {

/// Where an entry stands among the others of its text. Those before it are worth at least as much,
/// since it is of no use without them.
struct Place {
  Name end{};                    // Of a token. Entries with the same one are used together.
  std::optional<Name> before{};  // The `end` of the place before, if that is known.
};

/// The newest steps of one text. They change with every few tokens, so they are written only when
/// the text rests. All of it belongs to the store.
class Tail {
  friend class NamedStore;

  std::map<std::int64_t, std::pair<NewEntry, Place>> unwritten;  // By the number of tokens before.
  std::map<std::int64_t, Digest> passing;  // The keys of entries that are not lasting, likewise.
  std::int64_t oldest = 0;
  Name end{};
  std::optional<std::chrono::steady_clock::time_point> due;  // None while the text is growing.
};

/// Any thread may call it. No trouble with the folder is an exception.
class NamedStore {
 public:
  NamedStore(system::Path folder, NamedFolder::Warn warn);
  ~NamedStore();
  NamedStore(const NamedStore&) = delete;
  NamedStore& operator=(const NamedStore&) = delete;

  void set_bound(std::optional<std::size_t> bytes) { folder_.set_bound(bytes); }

  /// The entry that shares most of a step's first `names`, and has them exact if any does. The
  /// caller has so many of them `held` already. It finds what is still waiting to be written, too.
  Match find_step(const Name& before, std::span<const Name> names, std::size_t held);
  Match find_record(const Name& name, const Place& place = {});

  /// It waits only if much is waiting to be written.
  void put(NewEntry entry, const Place& place = {});

  /// For an entry that is whole, but not what its engine expects.
  void reject(const Match& match, const std::exception& error);

  /// Replaces the tail's steps from `start` on.
  void put_in_tail(const std::shared_ptr<Tail>& tail, std::int64_t start, NewEntry entry,
                   const Place& place);
  /// An entry that another process left is now this tail's to erase.
  void adopt(const std::shared_ptr<Tail>& tail, std::int64_t start, const Match& match);

  /// Nothing of the tail is written between these two calls. If `rest` is then the last call for a
  /// while, the text counts as used up to `end`, and its steps before `oldest` are no longer
  /// recent.
  void grow(const std::shared_ptr<Tail>& tail);
  void rest(const std::shared_ptr<Tail>& tail, std::int64_t oldest, const Name& end);
  /// Does not wait for that while, or for the writing.
  void write_soon(const std::shared_ptr<Tail>& tail);

  /// Returns when all is written, tails included.
  void flush();

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  struct Task {
    NewEntry entry;  // With no names, the task only marks its text as used, and tidies its tail.
    Place place;
    std::shared_ptr<Tail> tail{};
    std::int64_t start = 0;
  };

  struct Link {
    Name before{};
    std::vector<Digest> keys;
  };

  void wait_for(std::span<const Name> names, std::size_t held);
  void note(const Place& place, std::span<const Digest> keys);
  void enqueue(Task task);
  void enqueue_tail(const std::shared_ptr<Tail>& tail);
  void work();
  void carry_out(Task& task);
  void touch_text(Name end);

  NamedFolder folder_;
  const long process_;  // A child of fork() has no writer, and so writes nothing.
  std::mutex mutex_;    // Guards everything below, and every tail.
  std::condition_variable changed_;
  std::deque<Task> queue_;  // The first stays there until it is done.
  std::size_t queued_bytes_ = 0;
  std::uint64_t done_ = 0;
  std::set<std::shared_ptr<Tail>> tails_;             // That have changed since they were written.
  std::unordered_map<Name, Link, DigestHash> links_;  // By the end of a place.
  bool stopping_ = false;
  std::thread writer_;
};

}  // namespace tightkv::detail
