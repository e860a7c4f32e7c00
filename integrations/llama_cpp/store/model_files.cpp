#include "store/model_files.h"

#include <algorithm>
#include <chrono>
#include <cstring>

namespace tightkv::llama {
namespace {

using detail::system::FileVersion;
using detail::system::version_of;

constexpr std::size_t kBytesHashedAtOnce = 1 << 18;

/// A file that changed so lately could change again and keep its times, which are coarse.
constexpr std::chrono::seconds kTimeToSettle(2);

/// A part is named like "model-00001-of-00003.gguf".
bool are_parts_of_one(const std::vector<ModelFile>& files) {
  const std::string first = files.front().path.string();
  const std::size_t of = first.rfind("-of-");
  constexpr std::size_t kDigits = 5;
  if (of == std::string::npos || of < kDigits) return files.size() == 1;
  return std::all_of(files.begin(), files.end(), [&](const ModelFile& file) {
    const std::string other = file.path.string();
    return other.starts_with(first.substr(0, of - kDigits)) && other.ends_with(first.substr(of));
  });
}

std::optional<detail::Digest> read_digest(const ModelFile& model) try {
  const detail::system::InputFile file(model.path);
  std::vector<std::byte> room(kBytesHashedAtOnce);
  detail::Digest sum{};
  for (std::uint64_t offset = 0; offset < file.size(); offset += room.size()) {
    room.resize(std::min<std::uint64_t>(room.size(), file.size() - offset));
    if (!file.read(offset, room)) return std::nullopt;
    sum = detail::digest_of(sum, digest(room));
  }
  return version_of(model.path) == model.version ? std::optional(sum) : std::nullopt;
} catch (const std::filesystem::filesystem_error&) {
  return std::nullopt;
}

std::optional<detail::Digest> digest_of_file(const ModelFile& file, detail::NamedStore& store) {
  if (version_of(file.path) != file.version) return std::nullopt;
  const detail::Name name = detail::digest_of(detail::digest_of_text("file"), file.version);
  const detail::Match known = store.find_record(name);
  std::optional<detail::Digest> found;
  if (known.entry && known.entry->blobs.size() == 1 &&
      known.entry->blobs[0].size() == sizeof(detail::Digest)) {
    std::memcpy(found.emplace().data(), known.entry->blobs[0].data(), sizeof(detail::Digest));
  } else {
    const bool settled = std::chrono::nanoseconds(file.version.changed) + kTimeToSettle <
                         std::chrono::system_clock::now().time_since_epoch();
    found = read_digest(file);
    if (!settled) return found;
  }
  // Writing it again keeps it from being dropped.
  if (found) store.put({detail::EntryKind::kRecord, {name}, {{found->begin(), found->end()}}, ""});
  return found;
}

}  // namespace

std::vector<ModelFile> open_model_files() {
  std::vector<detail::system::Path> paths = detail::system::open_files("GGUF");
  std::sort(paths.begin(), paths.end());
  paths.erase(std::unique(paths.begin(), paths.end()), paths.end());
  std::vector<ModelFile> files;
  for (const detail::system::Path& path : paths) {
    if (const std::optional<FileVersion> version = version_of(path))
      files.push_back({path, *version});
  }
  if (!files.empty() && !are_parts_of_one(files)) files.clear();
  return files;
}

std::optional<detail::Digest> digest_of_files(std::span<const ModelFile> files,
                                              detail::NamedStore& store) {
  detail::Digest sum{};
  for (const ModelFile& file : files) {
    const std::optional<detail::Digest> own = digest_of_file(file, store);
    if (!own) return std::nullopt;
    sum = detail::digest_of(sum, *own);
  }
  return sum;
}

bool any_was_overwritten(std::span<const ModelFile> files) {
  return std::any_of(files.begin(), files.end(), [](const ModelFile& file) {
    const std::optional<FileVersion> now = version_of(file.path);
    return now && now->device == file.version.device && now->number == file.version.number &&
           (now->size != file.version.size || now->modified != file.version.modified);
  });
}

}  // namespace tightkv::llama
