// An older and a newer release, as two tables of which the second has one line more.
#include <gtest/gtest.h>

#include <array>
#include <limits>

#include "storage/columns.h"
#include "storage/setting_table.h"

namespace tightkv::detail {
namespace {

struct Toy {
  int size = 0;
  std::uint64_t mask = 0;

  bool operator==(const Toy&) const = default;
};

constexpr std::uint64_t kAllBits = std::numeric_limits<std::uint64_t>::max();

constexpr auto kToySettings = std::to_array<Setting<Toy>>({
    {"size", [](const Toy& toy, Json& value) { value = toy.size; }},
    {"mask", [](const Toy& toy, Json& value) { value = toy.mask; }, "7"},
});

constexpr auto kToyColumns = std::to_array<Column<Toy>>({
    {"size", Member<&Toy::size>()},
    {"mask", Member<&Toy::mask>(), 7},
});

std::string written_by(std::span<const Setting<Toy>> table, const Toy& toy) {
  JsonDocument document;
  write_settings(table, toy, document.root);
  return document.root.dump();
}

std::string read_by(std::span<const Setting<Toy>> table, std::string_view text) {
  JsonDocument document(text);
  complete_settings(table, "", document.root);
  return document.root.dump();
}

TEST(Growth, ANewSettingChangesTheTextOnlyIfItIsUsed) {
  const auto older = std::span(kToySettings).first(1);
  EXPECT_EQ(written_by(kToySettings, {3, 7}), written_by(older, {3, 7}));
  EXPECT_EQ(read_by(kToySettings, written_by(older, {3, 0})), R"({"mask":7,"size":3})");
  EXPECT_EQ(read_by(kToySettings, written_by(kToySettings, {3, 0})), R"({"mask":0,"size":3})");
  EXPECT_THROW(read_by(older, written_by(kToySettings, {3, 0})), NewerSnapshot);
}

TEST(Growth, ANewColumnChangesTheTableOnlyIfItIsUsed) {
  const std::vector<Toy> plain{{1, 7}, {-2, 7}};
  const auto without = Columns<Toy>::needed_for(kToyColumns, plain);
  EXPECT_EQ(without.names(), "size");
  EXPECT_EQ(Columns<Toy>::named(kToyColumns, "size").rows_of(without.cells_of(plain)), plain);

  const std::vector<Toy> masked{{1, 7}, {-2, kAllBits}};
  const auto with = Columns<Toy>::needed_for(kToyColumns, masked);
  EXPECT_EQ(Columns<Toy>::named(kToyColumns, with.names()).rows_of(with.cells_of(masked)), masked);
  EXPECT_THROW(Columns<Toy>::named(std::span(kToyColumns).first(1), with.names()), NewerSnapshot);
}

}  // namespace
}  // namespace tightkv::detail
