#include "storage/prefix/directory_index.h"

#include <algorithm>
#include <chrono>

namespace tightkv::detail {
namespace {

constexpr std::uint64_t kJournalMagic = 0x31'78'64'6e'69'76'6b'74;  // "tkvindx1"
constexpr std::string_view kJournalName = "journal";

// A survey takes time in proportion to the entries, so it is spread over several uses of each.
constexpr std::size_t kRecordsPerEntry = 4;
constexpr std::size_t kSpareRecords = 4096;

std::int64_t ticks_of(system::FileTime time) {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time.time_since_epoch()).count();
}

/// The system dates changes by a coarse clock, so one soon after ours could leave the time as it
/// is. It cannot leave a time in the past.
void backdate(const system::Path& directory) {
  std::error_code not_ours;
  std::filesystem::last_write_time(
      directory, system::FileTime::clock::now() - std::chrono::minutes(1), not_ours);
}

}  // namespace

DirectoryIndex::DirectoryIndex(const system::Path& directory)
    : directory_(directory), folder_(directory / ".tightkv-index"), lock_(directory) {
  current_ = lock_.held() && open_journal() &&
             journal_.read(reinterpret_cast<char*>(&header_), sizeof(Header)).good() &&
             write_header({}) && header_.magic == kJournalMagic &&
             header_.tail < header_.most_records &&
             header_.directory_time == ticks_of(std::filesystem::last_write_time(directory));
}

DirectoryIndex::Record DirectoryIndex::record_of(std::string_view key, system::FileTime time) {
  Record record{{}, ticks_of(time)};
  key.copy(record.key, kKeyLength);
  return record;
}

bool DirectoryIndex::open_journal() {
  journal_.close();
  journal_.clear();
  journal_.rdbuf()->pubsetbuf(nullptr, 0);  // So that no write waits for the destructor.
  const system::Path path = folder_ / kJournalName;
  if (system::status_of(path)) journal_.open(path, std::ios::in | std::ios::out | std::ios::binary);
  return journal_.is_open();
}

bool DirectoryIndex::write_header(const Header& header) {
  return journal_.seekp(0)
      .write(reinterpret_cast<const char*>(&header), sizeof(Header))
      .flush()
      .good();
}

void DirectoryIndex::note_size(const std::string& key, std::size_t bytes) {
  if (!current_) return;
  const auto old = system::status_of(entry_file(directory_, key));
  header_.bytes -= std::min<std::uint64_t>(old ? old->size : 0, header_.bytes);
  header_.bytes += bytes;
}

void DirectoryIndex::note_use(std::string_view key, system::FileTime time) {
  if (current_) new_records_.push_back(record_of(key, time));
}

std::size_t DirectoryIndex::pins_of(std::string_view key) const {
  const auto counter = system::status_of(folder_ / key);
  return counter ? counter->size : 0;
}

void DirectoryIndex::set_pins(std::string_view key, std::size_t count) const {
  const system::Path counter = folder_ / key;
  if (count == 0) {
    std::filesystem::remove(counter);
    return;
  }
  if (!system::status_of(counter)) write_file(counter, {}, /*durable=*/false);
  std::filesystem::resize_file(counter, count);
}

void DirectoryIndex::note_pins(const PrefixBackend::Keys& before, const PrefixBackend::Keys& now) {
  if (!current_) return;
  for (const std::string& key : now) set_pins(key, pins_of(key) + 1);
  for (const std::string& key : before) set_pins(key, std::max<std::size_t>(pins_of(key), 1) - 1);
}

void DirectoryIndex::trim_by_journal(std::size_t max_bytes) {
  journal_.seekg(static_cast<std::streamoff>(sizeof(Header) + header_.head * sizeof(Record)));
  for (Record record{}; header_.bytes > max_bytes && header_.head < header_.tail; ++header_.head) {
    journal_.read(reinterpret_cast<char*>(&record), sizeof(Record));
    const std::string_view key(record.key, kKeyLength);
    current_ = journal_.good() && is_key(key);
    if (!current_) return;
    const system::Path path = entry_file(directory_, key);
    const auto file = system::status_of(path);
    // One that was used again has a later record. One that is pinned gets one when it is unpinned.
    if (!file || ticks_of(file->modified) > record.time || pins_of(key) != 0) continue;
    std::filesystem::remove(path);
    header_.bytes -= std::min(file->size, header_.bytes);
  }
  // Either more is pinned than at the last survey, or another program has touched some entries.
  if (header_.bytes > std::max<std::uint64_t>(max_bytes, header_.pinned_bytes)) current_ = false;
}

std::size_t DirectoryIndex::trim(std::size_t max_bytes) {
  if (max_bytes == 0) current_ = false;  // Clearing also sweeps up what the index does not know.
  if (current_) trim_by_journal(max_bytes);
  if (current_) return header_.bytes;
  const Survey survey = survey_and_trim(directory_, max_bytes);
  try {
    if (lock_.held()) rebuild(survey);
  } catch (const std::filesystem::filesystem_error&) {
    // On a full or read-only disk, the store does without.
  }
  return survey.bytes;
}

void DirectoryIndex::rebuild(const Survey& survey) {
  for (const system::FileStatus& file : system::list_files(folder_)) {
    if (!survey.pins.contains(file.name) || survey.entries == 0) {
      std::filesystem::remove(folder_ / file.name);
    }
  }
  if (survey.entries == 0) {
    std::filesystem::remove(folder_);
    return;
  }
  system::make_private_directory(folder_);
  for (const auto& [key, count] : survey.pins) {
    if (pins_of(key) != count) set_pins(key, count);
  }
  write_file(folder_ / kJournalName, {}, /*durable=*/false);
  backdate(folder_);
  header_ = {.magic = kJournalMagic,
             .directory_time = 0,
             .bytes = survey.bytes,
             .pinned_bytes = survey.pinned_bytes,
             .head = 0,
             .tail = 0,
             .most_records = (1 + kRecordsPerEntry) * survey.entries + kSpareRecords};
  new_records_.clear();
  for (const system::FileStatus& file : survey.unpinned) {
    new_records_.push_back(record_of(file.name, file.modified));
  }
  current_ = open_journal();
}

void DirectoryIndex::save() {
  if (!current_) return;
  journal_.seekp(static_cast<std::streamoff>(sizeof(Header) + header_.tail * sizeof(Record)));
  journal_.write(reinterpret_cast<const char*>(new_records_.data()),
                 static_cast<std::streamsize>(new_records_.size() * sizeof(Record)));
  header_.tail += new_records_.size();
  if (header_.directory_time != ticks_of(std::filesystem::last_write_time(directory_))) {
    backdate(directory_);
    header_.directory_time = ticks_of(std::filesystem::last_write_time(directory_));
  }
  write_header(header_);  // After a failed write, the stream takes no other.
}

}  // namespace tightkv::detail
