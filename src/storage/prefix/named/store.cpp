#include "storage/prefix/named/store.h"

#include <algorithm>
#include <new>

#include "system/process.h"

namespace tightkv::detail {
namespace {

constexpr std::size_t kMostQueuedBytes = 128 << 20;
constexpr std::chrono::milliseconds kRestBeforeWriting(500);

/// For 4 million tokens. Forgetting them only lets entries age as if they had not been used.
constexpr std::size_t kMostLinks = 1 << 16;

}  // namespace

NamedStore::NamedStore(system::Path folder, NamedFolder::Warn warn)
    : folder_(std::move(folder), std::move(warn)),
      process_(system::process_id()),
      writer_([this] { work(); }) {}

NamedStore::~NamedStore() {
  flush();
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  writer_.join();
}

void NamedStore::note(const Place& place, std::span<const Digest> keys) {
  if (place.end == Name{}) return;
  const Lock lock(mutex_);
  if (links_.size() >= kMostLinks) links_.clear();
  Link& link = links_[place.end];
  link.before = place.before.value_or(link.before);
  for (const Digest& key : keys) {
    if (std::find(link.keys.begin(), link.keys.end(), key) == link.keys.end())
      link.keys.push_back(key);
  }
}

void NamedStore::wait_for(std::span<const Name> names, std::size_t held) {
  if (system::process_id() != process_) return;
  const auto helps = [&](const NewEntry& entry) { return shared_names(entry.names, names) > held; };
  Lock lock(mutex_);
  for (auto next = tails_.begin(); next != tails_.end();) {
    const std::shared_ptr<Tail> tail = *next++;
    if (std::any_of(tail->unwritten.begin(), tail->unwritten.end(),
                    [&](const auto& step) { return helps(step.second.first); }))
      enqueue_tail(tail);
  }
  const auto last = std::find_if(queue_.rbegin(), queue_.rend(),
                                 [&](const Task& task) { return helps(task.entry); });
  const std::uint64_t needed = done_ + (queue_.rend() - last);
  changed_.wait(lock, [&] { return done_ >= needed; });
}

Match NamedStore::find_step(const Name& before, std::span<const Name> names, std::size_t held) {
  wait_for(names, held);
  Match sealed = folder_.search(EntryKind::kSealed, names);
  Match recent = folder_.search(EntryKind::kRecent, names);
  for (const Match* match : {&sealed, &recent}) {
    if (match->entry) note({names[match->tokens - 1], before}, match->keys);
  }
  return recent.tokens >= sealed.tokens ? std::move(recent) : std::move(sealed);
}

Match NamedStore::find_record(const Name& name, const Place& place) {
  wait_for({&name, 1}, 0);
  Match match = folder_.search(EntryKind::kRecord, {&name, 1});
  if (!match.entry) return match;
  note(place, match.keys);
  return match;
}

void NamedStore::reject(const Match& match, const std::exception& error) {
  folder_.erase_damaged(match.keys.back(), error);
}

void NamedStore::enqueue(Task task) {
  const std::size_t bytes = task.entry.bytes();
  queue_.push_back(std::move(task));
  queued_bytes_ += bytes;
  changed_.notify_all();
}

void NamedStore::put(NewEntry entry, const Place& place) {
  if (system::process_id() != process_) return;
  Lock lock(mutex_);
  changed_.wait(
      lock, [&] { return queue_.empty() || queued_bytes_ + entry.bytes() <= kMostQueuedBytes; });
  enqueue({std::move(entry), place});
}

void NamedStore::put_in_tail(const std::shared_ptr<Tail>& tail, std::int64_t start, NewEntry entry,
                             const Place& place) {
  const Lock lock(mutex_);
  tail->unwritten.erase(tail->unwritten.lower_bound(start), tail->unwritten.end());
  tail->unwritten[start] = {std::move(entry), place};
}

void NamedStore::adopt(const std::shared_ptr<Tail>& tail, std::int64_t start, const Match& match) {
  if (match.entry->lasting || match.tokens != match.entry->names.size()) return;
  const Lock lock(mutex_);
  tail->passing[start] = match.keys.back();
}

void NamedStore::grow(const std::shared_ptr<Tail>& tail) {
  const Lock lock(mutex_);
  tail->due.reset();
}

void NamedStore::rest(const std::shared_ptr<Tail>& tail, std::int64_t oldest, const Name& end) {
  if (system::process_id() != process_) return;
  const Lock lock(mutex_);
  tail->unwritten.erase(tail->unwritten.begin(), tail->unwritten.lower_bound(oldest));
  tail->oldest = oldest;
  tail->end = end;
  tail->due = Clock::now() + kRestBeforeWriting;
  if (tails_.insert(tail).second) changed_.notify_all();
}

void NamedStore::enqueue_tail(const std::shared_ptr<Tail>& tail) {
  for (auto& steps = tail->unwritten; !steps.empty();) {
    auto step = steps.extract(steps.begin());
    enqueue({std::move(step.mapped().first), step.mapped().second, tail, step.key()});
  }
  enqueue({{}, {tail->end}, tail, tail->oldest});
  tails_.erase(tail);
}

void NamedStore::write_soon(const std::shared_ptr<Tail>& tail) {
  if (system::process_id() != process_) return;
  const Lock lock(mutex_);
  enqueue_tail(tail);
}

void NamedStore::flush() {
  if (system::process_id() != process_) return;
  Lock lock(mutex_);
  try {
    while (!tails_.empty()) enqueue_tail(std::shared_ptr(*tails_.begin()));
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    // A few tokens will be read again.
  }
  const std::uint64_t needed = done_ + queue_.size();
  changed_.wait(lock, [&] { return done_ >= needed; });
}

void NamedStore::work() {
  for (Lock lock(mutex_); !stopping_;) {
    try {
      for (auto next = tails_.begin(); next != tails_.end();) {
        const std::shared_ptr<Tail> tail = *next++;
        if (tail->due.value_or(Clock::time_point::max()) <= Clock::now()) enqueue_tail(tail);
      }
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
      // It is tried again.
    }
    if (queue_.empty()) {
      tails_.empty() ? changed_.wait(lock) : void(changed_.wait_for(lock, kRestBeforeWriting / 2));
      continue;
    }
    Task& task = queue_.front();
    const std::size_t bytes = task.entry.bytes();
    lock.unlock();
    try {
      carry_out(task);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Memory or threads have run out, and these tokens will be read again.
    }
    lock.lock();
    queue_.pop_front();
    queued_bytes_ -= bytes;
    ++done_;
    changed_.notify_all();
  }
}

void NamedStore::carry_out(Task& task) {
  const NewEntry& entry = task.entry;
  if (entry.names.empty()) {
    Lock lock(mutex_);
    for (auto& passing = task.tail->passing;
         !passing.empty() && passing.begin()->first < task.start;) {
      const Digest key = passing.extract(passing.begin()).mapped();
      lock.unlock();
      folder_.erase(key);
      lock.lock();
    }
    lock.unlock();
    return touch_text(task.place.end);
  }
  // Other threads still read the task's names.
  const NamedFolder::Filed filed = folder_.file(
      {entry.kind, entry.names, std::move(task.entry.blobs), entry.about, entry.lasting},
      [&] { touch_text(task.place.before.value_or(task.place.end)); });
  note(task.place, filed.keys);
  if (!task.tail || filed.keys.empty()) return;
  const Lock lock(mutex_);
  if (filed.lasting) {
    task.tail->passing.erase(task.start);
  } else {
    task.tail->passing[task.start] = filed.keys.back();
  }
}

/// Its start becomes the most recently used, so a text is dropped from its end.
void NamedStore::touch_text(Name end) {
  std::vector<Digest> keys;
  {
    const Lock lock(mutex_);
    for (auto link = links_.find(end); link != links_.end();
         link = links_.find(link->second.before))
      keys.insert(keys.end(), link->second.keys.rbegin(), link->second.keys.rend());
  }
  std::reverse(keys.begin(), keys.end());
  if (!keys.empty()) folder_.touch(keys);
}

}  // namespace tightkv::detail
