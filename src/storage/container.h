// The envelope of a snapshot: a safetensors file whose last tensor holds a checksum for each
// segment of all that comes before it. See docs/snapshot-format.md.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "storage/hash.h"
#include "storage/streams.h"

namespace tightkv::detail {

static_assert(std::endian::native == std::endian::little, "snapshots are little-endian");

inline constexpr int kSnapshotVersion = 1;

/// Small enough to stay in the second-level cache from being read to being hashed and copied.
inline constexpr std::size_t kSegmentBytes = std::size_t{64} << 10;

/// A tensor of shape [rows, columns], or [rows] if it has one column.
struct TensorType {
  std::string_view name;
  std::string_view dtype;
  std::size_t element_bytes;
  std::size_t columns;

  [[nodiscard]] constexpr std::size_t row_bytes() const { return element_bytes * columns; }
};

struct Extent {
  std::uint64_t offset = 0;  // From the start of the file.
  std::uint64_t rows = 0;
};

class ContainerWriter {
 public:
  /// Writes the header. The tensors' bytes must follow in the same order.
  ContainerWriter(Sink& sink, std::string_view settings, std::span<const TensorType> types,
                  std::span<const std::uint64_t> rows);

  void write(std::span<const std::byte> bytes);
  void finish();

 private:
  void flush_segment();

  Sink& sink_;
  std::vector<std::byte> segment_;
  std::vector<Digest> checksums_;
};

class ContainerReader {
 public:
  /// Checks the header, and locates a tensor of each type. Throws SnapshotError.
  ContainerReader(const Source& source, std::span<const TensorType> types);

  [[nodiscard]] const std::string& settings() const { return settings_; }
  [[nodiscard]] const Extent& extent(std::size_t tensor) const { return extents_[tensor]; }

  /// Reads on from an offset, and hands out no byte whose checksum has not been verified.
  class Cursor {
   public:
    Cursor(const ContainerReader& reader, std::uint64_t offset)
        : reader_(reader), offset_(offset) {}

    void seek(std::uint64_t offset) { offset_ = offset; }
    void read(std::span<std::byte> bytes);

   private:
    void load_segment();

    const ContainerReader& reader_;
    std::uint64_t offset_;
    std::uint64_t segment_start_ = 0;
    std::vector<std::byte> segment_;
  };

 private:
  const Source& source_;
  std::string settings_;
  std::vector<Extent> extents_;
  std::uint64_t checksums_offset_ = 0;
};

}  // namespace tightkv::detail
