#include "storage/prefix/database.h"

#ifdef TIGHTKV_SQLITE
#include <sqlite3.h>
#endif

#include "system/files.h"

namespace tightkv::detail {

#ifdef TIGHTKV_SQLITE
namespace {

void check_sqlite(int status) {
  if (status != SQLITE_OK) throw DatabaseError(sqlite3_errstr(status));
}

}  // namespace

bool Database::available() { return true; }

void Database::Close::operator()(sqlite3* connection) const { sqlite3_close(connection); }
void Database::Close::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

Database::Database(const std::filesystem::path& path) {
  sqlite3* connection = nullptr;
  const int status = sqlite3_open_v2(system::name_to_open(path).c_str(), &connection,
                                     SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, nullptr);
  connection_.reset(connection);
  check_sqlite(status);
}

void Database::run(const char* sql) {
  check_sqlite(sqlite3_exec(connection_.get(), sql, nullptr, nullptr, nullptr));
}

Database::Row Database::query(const char* sql, std::initializer_list<Value> values) {
  auto& prepared = statements_[sql];
  sqlite3_stmt* statement = prepared.get();
  if (statement == nullptr) {
    check_sqlite(sqlite3_prepare_v2(connection_.get(), sql, -1, &statement, nullptr));
    prepared.reset(statement);
  }
  int place = 0;
  for (const Value& value : values) {
    const auto* text = std::get_if<std::string_view>(&value);
    ++place;
    check_sqlite(text == nullptr
                     ? sqlite3_bind_int64(statement, place, std::get<0>(value))
                     : sqlite3_bind_text(statement, place, text->data(),
                                         static_cast<int>(text->size()), SQLITE_STATIC));
  }
  Row row;
  const int columns = sqlite3_step(statement) == SQLITE_ROW ? sqlite3_column_count(statement) : 0;
  for (int i = 0; i < columns; ++i) {
    if (sqlite3_column_type(statement, i) == SQLITE_INTEGER) {
      row.numbers.push_back(sqlite3_column_int64(statement, i));
    } else if (const unsigned char* text = sqlite3_column_text(statement, i)) {
      row.texts.emplace_back(reinterpret_cast<const char*>(text));
    }
  }
  check_sqlite(sqlite3_reset(statement));  // It repeats the step's error.
  return row;
}

#else

bool Database::available() { return false; }
void Database::Close::operator()(sqlite3* /*connection*/) const {}
void Database::Close::operator()(sqlite3_stmt* /*statement*/) const {}
Database::Database(const std::filesystem::path& /*path*/) { throw DatabaseError("no SQLite"); }
void Database::run(const char* /*sql*/) {}
Database::Row Database::query(const char* /*sql*/, std::initializer_list<Value> /*values*/) {
  return {};
}

#endif

}  // namespace tightkv::detail
