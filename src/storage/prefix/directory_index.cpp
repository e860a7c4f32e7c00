#include "storage/prefix/directory_index.h"

#include <chrono>

namespace tightkv::detail {
namespace {

constexpr std::string_view kDatabaseName = "index.sqlite";

// A row without a size is a key that is pinned, but not stored. Times are in nanoseconds.
constexpr const char* kSchema = R"(
  CREATE TABLE entries (key TEXT PRIMARY KEY, size DEFAULT 0, used DEFAULT 0, pins DEFAULT 0)
    WITHOUT ROWID;
  CREATE INDEX by_use ON entries (used) WHERE pins = 0;
  CREATE TABLE folder (bytes, modified);
  INSERT INTO folder VALUES (0, 0);
)";

std::int64_t ticks_of(system::FileTime time) {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time.time_since_epoch()).count();
}

std::int64_t time_of(const system::Path& directory) {
  return ticks_of(system::last_modified(directory));
}

/// The disk may be read-only, or the store another user's.
template <class Change>
void if_allowed(const Change& change) try {
  change();
} catch (const std::filesystem::filesystem_error&) {  // NOLINT(bugprone-empty-catch)
}

std::int64_t first_number(const Database::Row& row) {
  if (row.numbers.empty()) throw DatabaseError("a number is missing");
  return row.numbers.front();
}

void drop_if_unused(Database& database, std::string_view key) {
  database.query("DELETE FROM entries WHERE key = ? AND size = 0 AND pins <= 0", {key});
}

void set_size(Database& database, std::string_view key, std::int64_t size) {
  database.query(
      "UPDATE folder SET bytes = bytes + ?2 - ifnull((SELECT size FROM entries WHERE key = ?1), 0)",
      {key, size});
  database.query(
      "INSERT INTO entries (key, size) VALUES (?1, ?2) ON CONFLICT (key) DO UPDATE SET size = ?2",
      {key, size});
  if (size == 0) drop_if_unused(database, key);
}

void set_use(Database& database, std::string_view key, system::FileTime time) {
  database.query("UPDATE entries SET used = ? WHERE key = ?", {ticks_of(time), key});
}

void add_pins(Database& database, std::string_view key, std::int64_t count) {
  database.query(
      "INSERT INTO entries (key, pins) VALUES (?1, ?2) ON CONFLICT (key) DO UPDATE SET pins = pins "
      "+ ?2",
      {key, count});
  drop_if_unused(database, key);
}

}  // namespace

/// An index that is damaged, or on a full or read-only disk, is stale, and the store does without.
template <class Work>
void DirectoryIndex::if_current(const Work& work) {
  try {
    if (database_) work(*database_);
  } catch (const DatabaseError&) {
    database_.reset();
    if_allowed([&] { system::remove_file(folder_ / kDatabaseName); });
  }
}

Database& DirectoryIndex::begin() {
  Database& database = database_.emplace(folder_ / kDatabaseName);
  // A power cut may cost the index, as it may the entries. A crash of the process costs neither.
  database.run("PRAGMA synchronous = OFF; PRAGMA journal_mode = PERSIST; BEGIN");
  return database;
}

DirectoryIndex::DirectoryIndex(const system::Path& directory)
    : directory_(directory), folder_(directory / ".tightkv-index"), lock_(directory) {
  if (!lock_.held() || !system::status_of(folder_ / kDatabaseName)) return;
  try {
    directory_time_ = first_number(begin().query("SELECT modified FROM folder"));
    if (directory_time_ != time_of(directory)) database_.reset();
  } catch (const DatabaseError&) {
    database_.reset();
  }
}

void DirectoryIndex::note_size(std::string_view key, std::size_t bytes) {
  if_current(
      [&](Database& database) { set_size(database, key, static_cast<std::int64_t>(bytes)); });
}

void DirectoryIndex::note_use(std::string_view key, system::FileTime time) {
  if_current([&](Database& database) { set_use(database, key, time); });
}

void DirectoryIndex::note_pins(const PrefixBackend::Keys& before, const PrefixBackend::Keys& now) {
  if_current([&](Database& database) {
    for (const std::string& key : now) add_pins(database, key, 1);
    for (const std::string& key : before) add_pins(database, key, -1);
  });
}

std::size_t DirectoryIndex::trim_by_index(Database& database, std::size_t max_bytes) {
  while (true) {
    const auto bytes =
        static_cast<std::size_t>(first_number(database.query("SELECT bytes FROM folder")));
    if (bytes <= max_bytes) return bytes;
    const Database::Row oldest =
        database.query("SELECT key, used FROM entries WHERE pins = 0 ORDER BY used LIMIT 1");
    if (oldest.texts.empty()) return bytes;
    const std::string& key = oldest.texts.front();
    if (!is_key(key)) throw DatabaseError("a key is damaged");
    const system::Path path = entry_file(directory_, key);
    const auto file = system::status_of(path);
    if (file && ticks_of(file->modified) > first_number(oldest)) {
      set_use(database, key, file->modified);  // Another program has used it.
    } else {
      system::remove_file(path);
      set_size(database, key, 0);
    }
  }
}

std::size_t DirectoryIndex::trim(std::size_t max_bytes) {
  if (max_bytes == 0) database_.reset();  // Clearing also sweeps up what the index does not know.
  std::size_t bytes = 0;
  if_current([&](Database& database) { bytes = trim_by_index(database, max_bytes); });
  if (database_) return bytes;
  const Survey survey = survey_and_trim(directory_, max_bytes);
  try {
    if (lock_.held() && Database::available()) rebuild(survey);
  } catch (const std::runtime_error&) {
    database_.reset();
  }
  return survey.bytes;
}

void DirectoryIndex::rebuild(const Survey& survey) {
  for (const system::FileStatus& file : system::list_files(folder_))
    system::remove_file(folder_ / file.name);
  if (survey.entries.empty()) {
    system::remove_file(folder_);
    return;
  }
  system::make_private_directory(folder_);
  write_file(folder_ / kDatabaseName, {}, /*durable=*/false);
  Database& database = begin();
  database.run(kSchema);
  directory_time_ = 0;
  for (const system::FileStatus& file : survey.entries) {
    database.query("INSERT INTO entries (key, size, used) VALUES (?, ?, ?)",
                   {file.name, static_cast<std::int64_t>(file.size), ticks_of(file.modified)});
  }
  for (const auto& [key, count] : survey.pins) add_pins(database, key, count);
  database.query("UPDATE folder SET bytes = ?", {static_cast<std::int64_t>(survey.bytes)});
}

void DirectoryIndex::save() {
  if_current([&](Database& database) {
    if (directory_time_ != time_of(directory_)) {
      // The system may date changes by a coarse clock, so that one soon after ours leaves the time
      // as it is. It does not repeat a reading of the fine clock. The dot follows a link.
      if_allowed([&] { system::set_modified(directory_ / ".", system::FileTime::clock::now()); });
      database.query("UPDATE folder SET modified = ?", {time_of(directory_)});
    }
    database.run("COMMIT");
  });
}

}  // namespace tightkv::detail
