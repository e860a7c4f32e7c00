// The files of a store in a directory. They alone say what it holds: an entry's time of
// modification is its last use, and a pin's file lists keys, one after another.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "system/files.h"
#include "tightkv/prefix_store.h"

namespace tightkv::detail {

inline constexpr std::size_t kKeyLength = 32;

bool is_key(std::string_view text);

system::Path entry_file(const system::Path& directory, std::string_view key);
system::Path pin_file(const system::Path& directory, std::string_view name);

/// None if the file is missing, or has more than `most_bytes`.
std::optional<PrefixBackend::Bytes> read_file(const system::Path& path, std::size_t most_bytes);

void write_file(const system::Path& path, std::span<const std::byte> bytes, bool durable);

PrefixBackend::Keys read_pin(const system::Path& path);

struct Survey {
  std::vector<system::FileStatus> entries;   // Named by key.
  std::map<std::string, std::int64_t> pins;  // Of each key that has any.
  std::size_t bytes = 0;
};

/// Looks at every file, and removes what dead writers have left and the least recently used entries
/// beyond `max_bytes`. Any file that the store cannot have made is left alone.
Survey survey_and_trim(const system::Path& directory, std::size_t max_bytes);

}  // namespace tightkv::detail
