// Where a snapshot's bytes come from and go to: a file, or memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "storage/reject.h"
#include "system/files.h"

namespace tightkv::detail {

class Source {
 public:
  virtual ~Source() = default;

  [[nodiscard]] virtual std::uint64_t size() const = 0;

  /// The range lies within `size()`. Threads may read at once.
  virtual void read(std::uint64_t offset, std::span<std::byte> bytes) const = 0;
};

class FileSource final : public Source {
 public:
  explicit FileSource(const system::Path& path) : file_(path) {}

  [[nodiscard]] std::uint64_t size() const override { return file_.size(); }

  void read(std::uint64_t offset, std::span<std::byte> bytes) const override {
    if (!file_.read(offset, bytes)) reject_damaged("it was cut short while being read");
  }

 private:
  system::InputFile file_;
};

class MemorySource final : public Source {
 public:
  explicit MemorySource(std::span<const std::byte> bytes) : bytes_(bytes) {}

  [[nodiscard]] std::uint64_t size() const override { return bytes_.size(); }

  void read(std::uint64_t offset, std::span<std::byte> bytes) const override {
    std::copy_n(bytes_.data() + offset, bytes.size(), bytes.data());
  }

 private:
  std::span<const std::byte> bytes_;
};

class Sink {
 public:
  virtual ~Sink() = default;

  /// Called first, with the size of all that is to come.
  virtual void expect(std::uint64_t /*size*/) {}
  virtual void write(std::span<const std::byte> bytes) = 0;
};

struct FileSink final : Sink {
  explicit FileSink(system::Path path) : file(std::move(path)) {}

  void write(std::span<const std::byte> bytes) override { file.write(bytes); }

  system::Replacement file;
};

struct MemorySink final : Sink {
  void expect(std::uint64_t size) override { written.reserve(size); }

  void write(std::span<const std::byte> bytes) override {
    written.insert(written.end(), bytes.begin(), bytes.end());
  }

  std::vector<std::byte> written;
};

}  // namespace tightkv::detail
