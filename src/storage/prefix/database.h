// A file of SQLite's.
#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

struct sqlite3;
struct sqlite3_stmt;

namespace tightkv::detail {

struct DatabaseError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Database {
 public:
  using Value = std::variant<std::int64_t, std::string_view>;

  struct Row {
    std::vector<std::int64_t> numbers;  // The columns of each kind, in order.
    std::vector<std::string> texts;
  };

  /// False in a build without SQLite, where none can be opened.
  static bool available();

  /// The file exists. Closing it undoes any transaction that is open.
  explicit Database(const std::filesystem::path& path);

  /// Any number of statements.
  void run(const char* sql);

  /// One statement, a literal, with a value for each `?`. Returns its first row, or an empty one.
  Row query(const char* sql, std::initializer_list<Value> values = {});

 private:
  struct Close {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
  };

  std::unique_ptr<sqlite3, Close> connection_;
  std::map<const char*, std::unique_ptr<sqlite3_stmt, Close>> statements_;
};

}  // namespace tightkv::detail
