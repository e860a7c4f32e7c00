// Rows of a struct as a table of integers, whose columns a file names. See tables.h for the tables.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "storage/reject.h"

namespace tightkv::detail {

/// A member that is an integer of up to 64 bits, or a bool.
template <auto kMember>
struct Member {
  template <class Row>
  static auto& in(Row& row) {
    return row.*kMember;
  }
};

template <class Row>
struct Column {
  template <class Place>
  constexpr Column(std::string_view column_name, Place /*place*/,
                   std::optional<std::int64_t> value_if_absent = std::nullopt)
      : name(column_name), if_absent(value_if_absent), get(get_from<Place>), set(set_in<Place>) {}

  std::string_view name;
  /// What every row has in a file without this column. None if the column is required.
  std::optional<std::int64_t> if_absent;
  std::int64_t (*get)(const Row& row);
  void (*set)(Row& row, std::int64_t value);

 private:
  template <class Place>
  static std::int64_t get_from(const Row& row) {
    return static_cast<std::int64_t>(Place::in(row));
  }

  template <class Place>
  static void set_in(Row& row, std::int64_t value) {
    auto& member = Place::in(row);
    member = static_cast<std::remove_reference_t<decltype(member)>>(value);
  }
};

/// Those of a table's `known` columns that one file has, in its order.
template <class Row>
class Columns {
 public:
  using Known = std::span<const Column<Row>>;

  /// Leaves out any that says nothing, so that a release that does not know it can read the file.
  static Columns needed_for(Known known, std::span<const Row> rows) {
    Columns columns(known);
    for (const Column<Row>& column : known) {
      const auto differs = [&](const Row& row) { return column.get(row) != column.if_absent; };
      if (!column.if_absent || std::any_of(rows.begin(), rows.end(), differs)) {
        columns.present_.push_back(&column);
      }
    }
    return columns;
  }

  /// From what `names()` returned. Throws SnapshotError.
  static Columns named(Known known, std::string_view names) {
    Columns columns(known);
    for (std::size_t begin = 0; begin <= names.size();) {
      const std::string_view name = names.substr(begin, names.find(' ', begin) - begin);
      const auto found = std::find_if(known.begin(), known.end(),
                                      [&](const auto& column) { return column.name == name; });
      if (found == known.end()) reject_unknown("column", name);
      if (columns.has(*found)) reject_damaged("it has the column ", name, " twice");
      columns.present_.push_back(&*found);
      begin += name.size() + 1;
    }
    for (const Column<Row>& column : known) {
      if (column.if_absent || columns.has(column)) continue;
      reject_damaged("it lacks the column ", column.name);
    }
    return columns;
  }

  [[nodiscard]] std::size_t size() const { return present_.size(); }

  /// With a space between them.
  [[nodiscard]] std::string names() const {
    std::string text;
    for (const Column<Row>* column : present_) text.append(text.empty() ? "" : " ") += column->name;
    return text;
  }

  /// [rows][size()]
  [[nodiscard]] std::vector<std::int64_t> cells_of(std::span<const Row> rows) const {
    std::vector<std::int64_t> cells;
    cells.reserve(rows.size() * size());
    for (const Row& row : rows) {
      for (const Column<Row>* column : present_) cells.push_back(column->get(row));
    }
    return cells;
  }

  /// Throws SnapshotError for a cell that its member cannot hold.
  [[nodiscard]] std::vector<Row> rows_of(std::span<const std::int64_t> cells) const {
    Row blank{};
    for (const Column<Row>& column : known_) column.set(blank, column.if_absent.value_or(0));
    std::vector<Row> rows(cells.size() / size(), blank);
    auto cell = cells.begin();
    for (Row& row : rows) {
      for (const Column<Row>* column : present_) {
        const std::int64_t value = *cell++;
        column->set(row, value);
        if (column->get(row) == value) continue;
        reject_damaged("its column ", column->name, " has the impossible value ", value);
      }
    }
    return rows;
  }

 private:
  explicit Columns(Known known) : known_(known) {}

  [[nodiscard]] bool has(const Column<Row>& column) const {
    return std::find(present_.begin(), present_.end(), &column) != present_.end();
  }

  Known known_;
  std::vector<const Column<Row>*> present_;
};

}  // namespace tightkv::detail
