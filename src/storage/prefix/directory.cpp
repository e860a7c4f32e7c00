// A file appears whole, by renaming, and one that vanishes is a miss, so reading takes no lock.
// Entries are not flushed to the disk, since checksums catch what a power cut leaves.
#include "storage/prefix/directory.h"

#include <list>

#include "storage/prefix/directory_index.h"
#include "storage/prefix/time_limit.h"

namespace tightkv::detail {
namespace {

namespace fs = std::filesystem;
using Keys = PrefixBackend::Keys;

/// The first key becomes the most recent.
void mark_used(const fs::path& directory, const Keys& keys, DirectoryIndex& index) {
  // A tenth of a microsecond is the finest that some file systems keep.
  constexpr std::chrono::duration<std::int64_t, std::ratio<1, 10'000'000>> kTick(1);
  system::FileTime time = system::FileTime::clock::now() - std::ssize(keys) * kTick;
  for (std::size_t i = keys.size(); i-- > 0;) {
    system::set_modified(entry_file(directory, keys[i]), time += kTick);
    index.note_use(keys[i], time);
  }
}

/// Making a file may change the directory, and so takes the lock. Filling it, which is slow, does
/// not.
void write_entries(const fs::path& directory, const Keys& keys,
                   const std::vector<PrefixBackend::Bytes>& values) {
  system::make_directories(directory);
  std::list<system::Replacement> files;
  {
    DirectoryIndex index(directory);
    for (const std::string& key : keys) files.emplace_back(entry_file(directory, key));
    index.save();
  }
  std::size_t i = 0;
  for (system::Replacement& file : files) file.write(values[i++]);

  DirectoryIndex index(directory);
  i = 0;
  for (system::Replacement& file : files) {
    index.note_size(keys[i], values[i].size());
    file.commit(/*durable=*/false);
    ++i;
  }
  mark_used(directory, keys, index);
  index.save();
}

void set_pin(const fs::path& directory, const std::string& name, const Keys& keys) {
  std::string list;
  for (const std::string& key : keys) list += key;
  const fs::path file = pin_file(directory, name);
  DirectoryIndex index(directory);
  const Keys before = read_pin(file);
  if (list.empty()) {
    system::remove_file(file);
  } else {
    write_file(file, std::as_bytes(std::span(list)), /*durable=*/true);
  }
  index.note_pins(before, keys);
  mark_used(directory, before, index);
  index.save();
}

std::size_t trim_directory(const fs::path& directory, std::size_t max_bytes) {
  DirectoryIndex index(directory);
  const std::size_t left = index.trim(max_bytes);
  index.save();
  return left;
}

/// The work of each call owns what it uses, since it may outlive the call.
class Directory final : public PrefixBackend {
 public:
  Directory(fs::path path, std::size_t max_bytes, std::chrono::duration<double> timeout)
      : path_(std::move(path)),
        max_bytes_(max_bytes),
        timeout_(timeout),
        limit_(path_.string(), timeout) {}

  std::vector<bool> contains(const Keys& keys) override {
    return limit_.run([directory = path_, keys] {
      if (fs::exists(directory) && !fs::is_directory(directory)) {
        throw fs::filesystem_error("cannot open", directory,
                                   std::make_error_code(std::errc::not_a_directory));
      }
      std::vector<bool> present;
      for (const std::string& key : keys)
        present.push_back(system::is_present(entry_file(directory, key)));
      return present;
    });
  }

  std::vector<std::optional<PrefixBackend::Bytes>> read(const Keys& keys) override {
    return limit_.run([directory = path_, keys, most = max_bytes_] {
      std::vector<std::optional<PrefixBackend::Bytes>> values;
      for (const std::string& key : keys)
        values.push_back(read_file(entry_file(directory, key), most));
      return values;
    });
  }

  void write(const Keys& keys, std::vector<PrefixBackend::Bytes> values) override {
    limit_.run([directory = path_, keys, values = std::move(values), most = max_bytes_,
                deadline = std::chrono::steady_clock::now() + timeout_] {
      write_entries(directory, keys, values);
      // A caller that has given up does not trim.
      if (std::chrono::steady_clock::now() >= deadline) trim_directory(directory, most);
    });
  }

  void erase(const Keys& keys) override {
    limit_.run([directory = path_, keys] {
      DirectoryIndex index(directory);
      for (const std::string& key : keys) {
        system::remove_file(entry_file(directory, key));
        index.note_size(key, 0);
      }
      index.save();
    });
  }

  void touch(const Keys& keys) override {
    limit_.run([directory = path_, keys] {
      DirectoryIndex index(directory);
      mark_used(directory, keys, index);
      index.save();
    });
  }

  void pin(const std::string& name, const Keys& keys) override {
    limit_.run([directory = path_, name, keys] { set_pin(directory, name, keys); });
  }

  std::size_t trim(std::size_t max_bytes) override {
    return limit_.run(
        [directory = path_, max_bytes] { return trim_directory(directory, max_bytes); });
  }

 private:
  fs::path path_;
  std::size_t max_bytes_;
  std::chrono::duration<double> timeout_;
  TimeLimit limit_;
};

}  // namespace

std::shared_ptr<PrefixBackend> directory_backend(const fs::path& directory, std::size_t max_bytes,
                                                 std::chrono::duration<double> timeout) {
  return std::make_shared<Directory>(system::whole_path(directory), max_bytes, timeout);
}

}  // namespace tightkv::detail
