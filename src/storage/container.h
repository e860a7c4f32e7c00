// The envelope of a snapshot: a safetensors file whose last tensor holds a checksum for each
// segment of all that comes before it. It is the same in every version. See
// docs/snapshot-format.md.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "storage/hash.h"
#include "storage/streams.h"

namespace tightkv::detail {

static_assert(std::endian::native == std::endian::little, "snapshots are little-endian");

/// Small enough to stay in the second-level cache from being read to being hashed and copied.
inline constexpr std::size_t kSegmentBytes = std::size_t{64} << 10;

/// The strings of the header, but for the format's name and version.
using Metadata = std::map<std::string, std::string, std::less<>>;

struct CellType {
  std::string_view dtype;
  std::size_t bytes;
};

inline constexpr CellType kU8{"U8", 1};
inline constexpr CellType kI32{"I32", 4};
inline constexpr CellType kI64{"I64", 8};

/// A tensor of shape [rows, columns], or [rows].
struct TensorType {
  std::string_view name;
  CellType cell;
  std::optional<std::size_t> columns{};

  [[nodiscard]] constexpr std::size_t row_bytes() const { return cell.bytes * columns.value_or(1); }
};

/// What the header says of a tensor.
struct TensorEntry {
  std::string dtype;
  std::vector<std::uint64_t> shape;
  std::vector<std::uint64_t> data_offsets;  // Of its start and its end, from the header's end.

  bool operator==(const TensorEntry&) const = default;
};

struct Extent {
  std::uint64_t offset = 0;  // From the start of the file.
  std::uint64_t rows = 0;
};

class ContainerWriter {
 public:
  /// Writes the header. The tensors' bytes must follow in the same order.
  ContainerWriter(Sink& sink, int version, const Metadata& metadata,
                  std::span<const TensorType> types, std::span<const std::uint64_t> rows);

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
  /// Checks the version, the size and the header's checksum. Throws SnapshotError.
  ContainerReader(const Source& source, int newest_version);

  /// From 1 to `newest_version`.
  [[nodiscard]] int version() const { return version_; }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }

  /// The file must have just these tensors, in this order. Throws SnapshotError.
  [[nodiscard]] std::vector<Extent> locate(std::span<const TensorType> types) const;

  /// Checks every checksum, for a reader that uses the source's bytes where they are.
  void verify() const;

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
  [[nodiscard]] std::uint64_t rows_of(const TensorType& type, std::uint64_t begin) const;
  void locate_checksums();

  const Source& source_;
  int version_ = 0;
  Metadata metadata_;
  std::map<std::string, TensorEntry, std::less<>> tensors_;
  std::uint64_t data_offset_ = 0;
  std::uint64_t checksums_offset_ = 0;
};

}  // namespace tightkv::detail
