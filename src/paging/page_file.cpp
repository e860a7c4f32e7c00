#include "paging/page_file.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/errors.h"
#include "system/process.h"
#include "tightkv/digest.h"
#include "tightkv/errors.h"

namespace tightkv::detail {
namespace {

system::Path made(system::Path folder) {
  folder = system::whole_path(folder);
  system::make_directories(folder);
  return folder;
}

}  // namespace

PageFile::PageFile(system::Path folder, std::size_t extent_bytes)
    : folder_(made(std::move(folder))),
      file_(folder_),
      extent_bytes_(extent_bytes),
      writer_(system::process_id()) {}

bool PageFile::may_write() const { return system::process_id() == writer_; }

std::uint64_t PageFile::claim_extent() {
  while (first_free_ < users_.size() && users_[first_free_] != 0) ++first_free_;
  if (first_free_ == users_.size()) users_.push_back(0);
  users_[first_free_] = 1;
  return std::uint64_t{first_free_} * extent_bytes_;
}

void PageFile::remove_user(std::uint64_t offset) noexcept {
  const std::size_t extent = offset / extent_bytes_;
  if (--users_[extent] == 0) first_free_ = std::min(first_free_, extent);
}

void PageFile::shrink() noexcept {
  if (users_.empty() || users_.back() != 0 || !may_write()) return;
  while (!users_.empty() && users_.back() == 0) users_.pop_back();
  first_free_ = std::min(first_free_, users_.size());
  file_.cut_to(std::uint64_t{users_.size()} * extent_bytes_);
}

std::uint64_t PageFile::checksum_of(std::span<const std::byte> page) {
  std::uint64_t checksum = 0;
  std::memcpy(&checksum, digest(page).data(), sizeof checksum);
  return checksum;
}

void PageFile::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  file_.write(offset, bytes);
}

void PageFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  if (!file_.read(offset, bytes)) refuse_as("cut short");
}

void PageFile::verify(const FilePlace& place, std::span<const std::byte> page) const {
  if (checksum_of(page) != place.checksum) refuse_as("damaged");
}

void PageFile::refuse_as(const char* fault) const {
  throw SnapshotError(message("the file in ", folder_.string(),
                              " with the pages outside the working set is ", fault,
                              "; check that disk, and read the text again into a new sequence"));
}

}  // namespace tightkv::detail
