// Reading, writing and locking.
#include "system/files.h"

#include <cerrno>
#include <utility>

#include "system/windows/open_file.h"

namespace tightkv::detail::system {
namespace {

/// Windows cannot lock a directory, so a file in it stands for it. That file stays.
constexpr std::wstring_view kLockName = L".tightkv-lock";

// FileRenameInfoEx and its flags, which MinGW's headers do not always declare.
constexpr auto kRenameWithFlags = static_cast<FILE_INFO_BY_HANDLE_CLASS>(22);
constexpr DWORD kReplaceIfExists = 1;
constexpr DWORD kEvenIfOpen = 2;

DWORD rename_to(const OpenFile& file, const std::wstring& name) {
  const std::size_t name_bytes = name.size() * sizeof(wchar_t);
  std::vector<std::byte> room(sizeof(FILE_RENAME_INFO) + name_bytes);
  auto* request = reinterpret_cast<FILE_RENAME_INFO*>(room.data());
  request->FileNameLength = static_cast<DWORD>(name_bytes);
  name.copy(request->FileName, name.size());
  const auto rename = [&](FILE_INFO_BY_HANDLE_CLASS kind, DWORD flags) {
    *reinterpret_cast<DWORD*>(request) = flags;  // For FileRenameInfo, its first byte is a BOOLEAN.
    return file.set(kind, request, room.size());
  };
  // Only NTFS replaces a file that is being read. FAT and network shares refuse the request.
  return rename(kRenameWithFlags, kReplaceIfExists | kEvenIfOpen) == ERROR_SUCCESS
             ? ERROR_SUCCESS
             : rename(FileRenameInfo, kReplaceIfExists);
}

}  // namespace

struct InputFile::Handle : OpenFile {};

InputFile::InputFile(const Path& path) : path_(path), file_(std::make_unique<Handle>()) {
  const DWORD error =
      patiently([&] { return file_->open(path, GENERIC_READ, kShareAll, OPEN_EXISTING); });
  if (error != ERROR_SUCCESS) fail_with("cannot open", path, error);
  if (GetFileType(file_->get()) != FILE_TYPE_DISK) {
    file_->close();
    return;
  }
  FILE_STANDARD_INFO status{};
  if (GetFileInformationByHandleEx(file_->get(), FileStandardInfo, &status, sizeof(status)) == 0)
    fail_with("cannot open", path, GetLastError());
  if (status.Directory != 0) fail("cannot open", path, EISDIR);
  size_ = status.EndOfFile.QuadPart;
}

InputFile::~InputFile() = default;

bool InputFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  return file_->get() != nullptr ? file_->read(offset, bytes, path_) : bytes.empty();
}

struct NamelessFile::Handle : OpenFile {};

NamelessFile::NamelessFile(const Path& folder)
    : folder_(folder), file_(std::make_unique<Handle>()) {
  const DWORD error = file_->open(unfinished_beside(folder / ""), GENERIC_READ | GENERIC_WRITE, 0,
                                  CREATE_NEW, FILE_FLAG_DELETE_ON_CLOSE);
  if (error != ERROR_SUCCESS) fail_with("cannot create a file in", folder, error);
}

NamelessFile::~NamelessFile() = default;

bool NamelessFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  return file_->read(offset, bytes, folder_);
}

void NamelessFile::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  file_->write(offset, bytes, folder_);
}

void NamelessFile::cut_to(std::uint64_t size) const noexcept {
  FILE_END_OF_FILE_INFO end{};
  end.EndOfFile.QuadPart = static_cast<LONGLONG>(size);
  file_->set(FileEndOfFileInfo, &end, sizeof(end));
}

/// Nobody else may remove the file while it is open. Until it is whole it is marked for removal, so
/// it vanishes if the writer is killed, as Ollama's server is.
struct Replacement::Handle : OpenFile {
  std::uint64_t size = 0;

  DWORD remove_on_closing(bool remove) const {
    FILE_DISPOSITION_INFO fate{static_cast<BOOLEAN>(remove)};
    return set(FileDispositionInfo, &fate, sizeof(fate));
  }
};

Replacement::Replacement(Path path)
    : path_(std::move(path)),
      unfinished_(unfinished_beside(path_)),
      file_(std::make_unique<Handle>()) {
  const DWORD error = file_->open(unfinished_, GENERIC_WRITE | DELETE, FILE_SHARE_READ, CREATE_NEW);
  if (error != ERROR_SUCCESS) fail_with("cannot create", path_, error);
  file_->remove_on_closing(true);
}

Replacement::~Replacement() {
  if (file_->get() != nullptr) file_->remove_on_closing(true);
}

void Replacement::write(std::span<const std::byte> bytes) {
  file_->write(file_->size, bytes, path_);
  file_->size += bytes.size();
}

void Replacement::commit(bool durable) {
  if (durable && FlushFileBuffers(file_->get()) == 0)
    fail_with("cannot write", path_, GetLastError());
  const std::wstring name = long_form(path_);
  DWORD error = file_->remove_on_closing(false);
  if (error == ERROR_SUCCESS) error = patiently([&] { return rename_to(*file_, name); });
  if (error != ERROR_SUCCESS) fail_with("cannot replace", path_, error);
  if (durable && FlushFileBuffers(file_->get()) == 0) error = GetLastError();
  // Closing may set the file's time, so it must come before anyone else does.
  file_->close();
  if (error != ERROR_SUCCESS) fail_with("cannot flush the name of", path_, error);
}

void remove_if_abandoned(const Path& path) { DeleteFileW(long_form(path).c_str()); }

struct DirectoryLock::Handle : OpenFile {};

DirectoryLock::DirectoryLock(const Path& directory) : directory_(std::make_unique<Handle>()) {
  OVERLAPPED first_byte{};
  const DWORD error = patiently([&] {
    return directory_->open(directory / kLockName, GENERIC_WRITE, kShareAll, OPEN_ALWAYS);
  });
  if (error != ERROR_SUCCESS ||
      LockFileEx(directory_->get(), LOCKFILE_EXCLUSIVE_LOCK, 0, 1, 0, &first_byte) == 0)
    directory_.reset();
}

/// After closing alone, Windows may take its time to let go.
DirectoryLock::~DirectoryLock() {
  if (held()) UnlockFile(directory_->get(), 0, 0, 1, 0);
}

}  // namespace tightkv::detail::system
