// Writing and reading a JSON object by a table of its members. The tables are in settings.cpp.
#pragma once

#include <algorithm>
#include <string_view>

#include "cache/option_table.h"
#include "storage/json.h"
#include "storage/reject.h"

namespace tightkv::detail {

template <class Options>
struct Setting {
  std::string_view name;
  void (*describe)(const Options& options, Json& value);
  std::string_view if_absent{};  ///< As in `Option`.
  Written written = Written::kUnlessDefault;
};

/// Makes `object`, which is null, the settings as a file has them.
template <class Table, class Options>
void write_settings(const Table& table, const Options& options, Json& object) {
  object = Json::object();
  for (const Setting<Options>& setting : table) {
    JsonDocument value;
    setting.describe(options, value.root);
    const bool optional = setting.written == Written::kUnlessDefault && !setting.if_absent.empty();
    if (optional && value.root == JsonDocument(setting.if_absent).root) continue;
    object[setting.name].swap(value.root);
  }
}

/// Fills in what a file's `object` leaves out. Throws SnapshotError, with `path` before any name.
template <class Table>
void complete_settings(const Table& table, std::string_view path, Json& object) {
  for (const auto& member : object.get_ref<const Json::object_t&>()) {
    const auto names_it = [&](const auto& setting) { return setting.name == member.first; };
    if (std::none_of(table.begin(), table.end(), names_it)) {
      reject_unknown("setting", message(path, member.first));
    }
  }
  for (const auto& setting : table) {
    if (object.contains(setting.name)) continue;
    if (setting.if_absent.empty()) reject_damaged("it lacks the setting ", path, setting.name);
    JsonDocument value(setting.if_absent);
    object[setting.name].swap(value.root);
  }
}

}  // namespace tightkv::detail
