#include "storage/prefix/directory_files.h"

#include <algorithm>

namespace tightkv::detail {
namespace {

constexpr std::string_view kEntrySuffix = ".tkv";
constexpr std::string_view kPinSuffix = ".pin";
constexpr std::size_t kMostPinBytes = 64 << 20;

bool is_key_with(std::string_view name, std::string_view suffix) {
  return is_key(name.substr(0, kKeyLength)) && name.substr(kKeyLength) == suffix;
}

}  // namespace

bool is_key(std::string_view text) {
  return text.size() == kKeyLength &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

system::Path entry_file(const system::Path& directory, std::string_view key) {
  return directory / std::string(key).append(kEntrySuffix);
}

system::Path pin_file(const system::Path& directory, std::string_view name) {
  return directory / std::string(name).append(kPinSuffix);
}

std::optional<PrefixBackend::Bytes> read_file(const system::Path& path, std::size_t most_bytes) {
  try {
    const system::InputFile file(path);
    if (file.size() > most_bytes) return std::nullopt;
    PrefixBackend::Bytes bytes(file.size());
    return file.read(0, bytes) ? std::move(bytes) : PrefixBackend::Bytes();
  } catch (const std::filesystem::filesystem_error& error) {
    if (error.code() == std::errc::no_such_file_or_directory) return std::nullopt;
    if (error.code() == std::errc::is_a_directory) return PrefixBackend::Bytes();
    throw;
  }
}

void write_file(const system::Path& path, std::span<const std::byte> bytes, bool durable) {
  system::Replacement file(path);
  file.write(bytes);
  file.commit(durable);
}

PrefixBackend::Keys read_pin(const system::Path& path) {
  const auto list = read_file(path, kMostPinBytes).value_or(PrefixBackend::Bytes());
  PrefixBackend::Keys keys;
  for (std::size_t at = 0; at + kKeyLength <= list.size(); at += kKeyLength) {
    const std::string_view key(reinterpret_cast<const char*>(list.data() + at), kKeyLength);
    if (is_key(key)) keys.emplace_back(key);
  }
  return keys;
}

Survey survey_and_trim(const system::Path& directory, std::size_t max_bytes) {
  Survey survey;
  std::vector<system::FileStatus> files = system::list_files(directory);
  for (const system::FileStatus& file : files) {
    if (file.name.starts_with(system::kUnfinishedPrefix)) {
      system::remove_if_abandoned(directory / file.name);
    } else if (is_key_with(file.name, kPinSuffix)) {
      for (const std::string& key : read_pin(directory / file.name)) ++survey.pins[key];
    }
  }
  std::erase_if(files, [](const auto& file) { return !is_key_with(file.name, kEntrySuffix); });
  std::sort(files.begin(), files.end(),
            [](const auto& a, const auto& b) { return a.modified < b.modified; });
  for (const system::FileStatus& file : files) survey.bytes += file.size;
  for (system::FileStatus& file : files) {
    file.name.resize(kKeyLength);
    if ((survey.bytes > max_bytes || max_bytes == 0) && !survey.pins.contains(file.name)) {
      system::remove_file(entry_file(directory, file.name));
      survey.bytes -= file.size;
    } else {
      survey.entries.push_back(std::move(file));
    }
  }
  return survey;
}

}  // namespace tightkv::detail
