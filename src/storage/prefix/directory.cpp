// There are no locks for a dead process to hold. A file appears whole, by renaming; its time of
// modification is its last use; and one that vanishes is a miss. Nothing is flushed to the disk,
// since checksums catch what a power cut leaves.
#include "storage/prefix/directory.h"

#include <algorithm>
#include <set>

#include "storage/prefix/time_limit.h"
#include "system/files.h"

namespace tightkv::detail {
namespace {

namespace fs = std::filesystem;
using Keys = PrefixBackend::Keys;
using Bytes = PrefixBackend::Bytes;

constexpr std::size_t kKeyLength = 32;
constexpr std::string_view kEntrySuffix = ".tkv";
constexpr std::string_view kPinSuffix = ".pin";  // Such a file lists keys, one after another.
constexpr std::size_t kMostPinBytes = 64 << 20;

bool is_ours(std::string_view name, std::string_view suffix) {
  return name.find_first_not_of("0123456789abcdef") == kKeyLength &&
         name.substr(kKeyLength) == suffix;
}

fs::path file_of(const fs::path& directory, const std::string& key,
                 std::string_view suffix = kEntrySuffix) {
  return directory / (key + std::string(suffix));
}

std::optional<Bytes> read_file(const fs::path& path, std::size_t most_bytes) {
  try {
    const system::InputFile file(path);
    if (file.size() > most_bytes) return std::nullopt;
    Bytes bytes(file.size());
    return file.read(0, bytes) ? std::move(bytes) : Bytes();
  } catch (const fs::filesystem_error& error) {
    if (error.code() == std::errc::no_such_file_or_directory) return std::nullopt;
    if (error.code() == std::errc::is_a_directory) return Bytes();
    throw;
  }
}

void write_file(const fs::path& path, std::span<const std::byte> bytes, bool durable) {
  system::make_directories(path.parent_path());
  system::Replacement file(path);
  file.write(bytes);
  file.commit(durable);
}

std::set<std::string> pinned_keys(const fs::path& directory,
                                  std::span<const system::FileStatus> files) {
  std::set<std::string> keys;
  for (const system::FileStatus& file : files) {
    if (!is_ours(file.name, kPinSuffix)) continue;
    const Bytes list = read_file(directory / file.name, kMostPinBytes).value_or(Bytes());
    for (std::size_t at = 0; at + kKeyLength <= list.size(); at += kKeyLength) {
      keys.emplace(reinterpret_cast<const char*>(list.data() + at), kKeyLength);
    }
  }
  return keys;
}

/// Leaves alone any file that the store cannot have made.
std::size_t trim_directory(const fs::path& directory, std::size_t max_bytes) {
  std::vector<system::FileStatus> files = system::list_files(directory);
  const std::set<std::string> pinned = pinned_keys(directory, files);
  std::erase_if(files, [](const system::FileStatus& file) {
    return !is_ours(file.name, kEntrySuffix) && !file.name.starts_with(system::kUnfinishedPrefix);
  });
  std::size_t bytes = 0;
  for (const system::FileStatus& file : files) bytes += file.size;
  std::sort(files.begin(), files.end(),
            [](const auto& a, const auto& b) { return a.modified < b.modified; });
  for (auto file = files.begin(); bytes > max_bytes && file != files.end(); ++file) {
    if (pinned.contains(file->name.substr(0, kKeyLength))) continue;
    fs::remove(directory / file->name);
    bytes -= file->size;
  }
  return bytes;
}

/// The work of each call owns what it uses, since it may outlive the call.
class Directory final : public PrefixBackend {
 public:
  Directory(fs::path path, std::size_t max_entry_bytes, std::chrono::duration<double> timeout)
      : path_(std::move(path)),
        max_entry_bytes_(max_entry_bytes),
        limit_(path_.string(), timeout) {}

  std::vector<bool> contains(const Keys& keys) override {
    return limit_.run([directory = path_, keys] {
      if (fs::exists(directory) && !fs::is_directory(directory)) {
        throw fs::filesystem_error("cannot open", directory,
                                   std::make_error_code(std::errc::not_a_directory));
      }
      std::vector<bool> present;
      for (const std::string& key : keys) present.push_back(fs::exists(file_of(directory, key)));
      return present;
    });
  }

  std::vector<std::optional<Bytes>> read(const Keys& keys) override {
    return limit_.run([directory = path_, keys, most = max_entry_bytes_] {
      std::vector<std::optional<Bytes>> values;
      for (const std::string& key : keys)
        values.push_back(read_file(file_of(directory, key), most));
      return values;
    });
  }

  void write(const Keys& keys, std::vector<Bytes> values) override {
    limit_.run([directory = path_, keys, values = std::move(values)] {
      for (std::size_t i = 0; i < keys.size(); ++i) {
        write_file(file_of(directory, keys[i]), values[i], /*durable=*/false);
      }
    });
  }

  void erase(const Keys& keys) override {
    limit_.run([directory = path_, keys] {
      for (const std::string& key : keys) fs::remove(file_of(directory, key));
    });
  }

  void touch(const Keys& keys) override {
    limit_.run([directory = path_, keys] {
      // A tenth of a microsecond is the finest that some file systems keep.
      constexpr std::chrono::duration<int, std::ratio<1, 10'000'000>> kTick(1);
      system::FileTime time = system::FileTime::clock::now();
      for (const std::string& key : keys)
        system::set_modified(file_of(directory, key), time -= kTick);
    });
  }

  void pin(const std::string& name, const Keys& keys) override {
    std::string list;
    for (const std::string& key : keys) list += key;
    limit_.run([file = file_of(path_, name, kPinSuffix), list] {
      if (list.empty()) {
        fs::remove(file);
      } else {
        write_file(file, std::as_bytes(std::span(list)), /*durable=*/true);
      }
    });
  }

  std::size_t trim(std::size_t max_bytes) override {
    return limit_.run(
        [directory = path_, max_bytes] { return trim_directory(directory, max_bytes); });
  }

 private:
  fs::path path_;
  std::size_t max_entry_bytes_;
  TimeLimit limit_;
};

}  // namespace

std::shared_ptr<PrefixBackend> directory_backend(const fs::path& directory,
                                                 std::size_t max_entry_bytes,
                                                 std::chrono::duration<double> timeout) {
  return std::make_shared<Directory>(fs::absolute(directory), max_entry_bytes, timeout);
}

}  // namespace tightkv::detail
