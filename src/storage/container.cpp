#include "storage/container.h"

#include <algorithm>

#include "common/arithmetic.h"
#include "storage/json.h"

namespace tightkv::detail {
namespace {

constexpr std::string_view kFormatName = "tightkv";
constexpr TensorType kChecksums{"checksums", kU8, sizeof(Digest)};
constexpr std::uint64_t kLengthBytes = sizeof(std::uint64_t);  // Of the header's length.
constexpr std::uint64_t kMostHeaderBytes = 4 << 20;
constexpr std::uint64_t kDataAlignment = 64;
constexpr std::uint64_t kMostRows = std::uint64_t{1} << 48;  // No offset can then overflow.

TensorEntry entry_for(const TensorType& type, std::uint64_t rows, std::uint64_t begin) {
  TensorEntry entry{std::string(type.cell.dtype), {rows}, {begin, begin + rows * type.row_bytes()}};
  if (type.columns) entry.shape.push_back(*type.columns);
  return entry;
}

void add_entry(Json& header, std::string_view name, const TensorEntry& entry) {
  Json& object = header[name] = Json::object();
  object["dtype"] = entry.dtype;
  Json& shape = object["shape"] = Json::array();
  for (const std::uint64_t size : entry.shape) shape.push_back(size);
  Json& offsets = object["data_offsets"] = Json::array();
  for (const std::uint64_t offset : entry.data_offsets) offsets.push_back(offset);
}

/// Empty if it is anything but a list of sizes.
std::vector<std::uint64_t> sizes_in(const Json& list) {
  std::vector<std::uint64_t> sizes;
  if (!list.is_array()) return {};
  for (const Json& size : list) {
    if (!size.is_number_unsigned()) return {};
    sizes.push_back(size.get<std::uint64_t>());
  }
  return sizes;
}

/// Empty if it is not a string.
std::string string_in(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>() : std::string();
}

/// One that is malformed equals no `entry_for`.
TensorEntry entry_in(const Json& object) {
  if (object.size() != 3) return {};
  return {string_in(member_of(object, "dtype")), sizes_in(member_of(object, "shape")),
          sizes_in(member_of(object, "data_offsets"))};
}

std::string read_header(const Source& source) {
  constexpr std::string_view kRemedy = "; pass a whole file that save() wrote";
  std::uint64_t length = 0;
  if (source.size() < kLengthBytes) {
    reject("is cut short: it has ", source.size(), " bytes, too few for a header", kRemedy);
  }
  source.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMostHeaderBytes) {
    reject("is not a tightkv file, or is damaged: it does not start as one does", kRemedy);
  }
  if (length > source.size() - kLengthBytes) {
    reject("is cut short: it has ", source.size(), " bytes, but its header alone takes ",
           kLengthBytes + length, kRemedy);
  }
  std::string text(length, ' ');
  source.read(kLengthBytes, std::as_writable_bytes(std::span(text)));
  return text;
}

int checked_version(const Json& metadata, int newest) {
  const Json& format = member_of(metadata, "format");
  if (string_in(format) != kFormatName) {
    reject("is not a tightkv file: its format is ", brief(format), ", expected \"", kFormatName,
           "\"; pass a file that save() wrote");
  }
  const Json& found = member_of(metadata, "version");
  for (int version = 1; version <= newest; ++version) {
    if (string_in(found) == std::to_string(version)) return version;
  }
  throw NewerSnapshot(message("the snapshot has format version ", brief(found),
                              ", but this release reads 1 to ", newest,
                              "; if it comes from a newer one, upgrade tightkv"));
}

}  // namespace

ContainerWriter::ContainerWriter(Sink& sink, int version, const Metadata& metadata,
                                 std::span<const TensorType> types,
                                 std::span<const std::uint64_t> rows)
    : sink_(sink) {
  JsonDocument header;
  header.root = Json::object();
  Json& strings = header.root["__metadata__"] = Json::object();
  strings["format"] = kFormatName;
  strings["version"] = std::to_string(version);
  for (const auto& [key, value] : metadata) strings[key] = value;
  std::uint64_t data_bytes = 0;
  for (std::size_t i = 0; i < types.size(); ++i) {
    add_entry(header.root, types[i].name, entry_for(types[i], rows[i], data_bytes));
    data_bytes += rows[i] * types[i].row_bytes();
  }
  const auto text_for = [&](std::uint64_t segments) {
    discard(header.root[kChecksums.name]);
    add_entry(header.root, kChecksums.name, entry_for(kChecksums, segments, data_bytes));
    return header.root.dump();
  };
  // The header counts the segments, of which it fills some itself. So it gets room for any count.
  const std::uint64_t start =
      round_up(kLengthBytes + text_for(data_bytes + kMostHeaderBytes).size(), kDataAlignment);
  const std::uint64_t length = start - kLengthBytes;
  if (length > kMostHeaderBytes) {
    refuse("the cache's settings need a header of ", length, " bytes, but a snapshot has room for ",
           kMostHeaderBytes, "; use a shorter identity");
  }
  const std::uint64_t segments = ceil_div(start + data_bytes, kSegmentBytes);
  std::string text = text_for(segments);
  text.resize(length, ' ');

  sink.expect(start + data_bytes + segments * sizeof(Digest));
  segment_.reserve(kSegmentBytes);
  write(std::as_bytes(std::span(&length, 1)));
  write(std::as_bytes(std::span(text)));
}

void ContainerWriter::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto piece = bytes.first(std::min(bytes.size(), kSegmentBytes - segment_.size()));
    segment_.insert(segment_.end(), piece.begin(), piece.end());
    bytes = bytes.subspan(piece.size());
    if (segment_.size() == kSegmentBytes) flush_segment();
  }
}

void ContainerWriter::flush_segment() {
  checksums_.push_back(digest(segment_));
  sink_.write(segment_);
  segment_.clear();
}

void ContainerWriter::finish() {
  if (!segment_.empty()) flush_segment();
  sink_.write(std::as_bytes(std::span(checksums_)));
}

ContainerReader::ContainerReader(const Source& source, int newest_version) : source_(source) {
  const std::string text = read_header(source);
  const JsonDocument header(text);
  if (!header.root.is_object()) reject_damaged("its header is not a JSON object");
  const Json& strings = member_of(header.root, "__metadata__");
  version_ = checked_version(strings, newest_version);
  for (const auto& [key, value] : strings.get_ref<const Json::object_t&>()) {
    if (key != "format" && key != "version") metadata_.emplace(key, string_in(value));
  }
  for (const auto& [name, value] : header.root.get_ref<const Json::object_t&>()) {
    if (&value != &strings) tensors_.emplace(name, entry_in(value));
  }
  data_offset_ = kLengthBytes + text.size();
  locate_checksums();

  // From here on, a name that is not known is a newer release's, and not an accident.
  std::string verified(text.size(), ' ');
  Cursor(*this, kLengthBytes).read(std::as_writable_bytes(std::span(verified)));
  if (verified != text) reject_damaged("it changed while being read");
}

/// Of the tensor that must start `begin` bytes into the data.
std::uint64_t ContainerReader::rows_of(const TensorType& type, std::uint64_t begin) const {
  const auto found = tensors_.find(type.name);
  if (found != tensors_.end() && !found->second.shape.empty()) {
    const std::uint64_t rows = found->second.shape.front();
    if (rows <= kMostRows && found->second == entry_for(type, rows, begin)) return rows;
  }
  reject_damaged("its tensor \"", type.name, "\" is missing, or has another type or place");
}

void ContainerReader::locate_checksums() {
  const auto found = tensors_.find(kChecksums.name);
  const bool placed = found != tensors_.end() && !found->second.data_offsets.empty();
  const std::uint64_t begin = placed ? std::min(found->second.data_offsets.front(), kMostRows) : 0;
  const std::uint64_t segments = rows_of(kChecksums, begin);
  checksums_offset_ = data_offset_ + begin;
  if (segments != ceil_div(checksums_offset_, kSegmentBytes)) {
    reject_damaged("it has ", segments, " checksums for ", checksums_offset_, " bytes");
  }
  const std::uint64_t size = checksums_offset_ + segments * sizeof(Digest);
  if (size != source_.size()) {
    reject(size > source_.size() ? "is cut short" : "is too long", ": it has ", source_.size(),
           " bytes, but its header says ", size, "; copy it again, or compute it again");
  }
}

std::vector<Extent> ContainerReader::locate(std::span<const TensorType> types) const {
  for (const auto& tensor : tensors_) {
    const auto names_it = [&](const TensorType& type) { return type.name == tensor.first; };
    if (!names_it(kChecksums) && std::none_of(types.begin(), types.end(), names_it)) {
      reject_unknown("tensor", tensor.first);
    }
  }
  std::vector<Extent> extents;
  std::uint64_t end = data_offset_;
  for (const TensorType& type : types) {
    extents.push_back({end, rows_of(type, end - data_offset_)});
    end += extents.back().rows * type.row_bytes();
  }
  if (end != checksums_offset_) reject_damaged("its tensors do not end where its checksums start");
  return extents;
}

void ContainerReader::verify() const {
  Cursor cursor(*this, 0);
  for (std::uint64_t offset = 0; offset < checksums_offset_; offset += kSegmentBytes) {
    std::byte first{};
    cursor.seek(offset);
    cursor.read({&first, 1});
  }
}

void ContainerReader::Cursor::read(std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    if (offset_ - segment_start_ >= segment_.size()) load_segment();
    const auto ready = std::span(segment_).subspan(offset_ - segment_start_);
    const std::size_t count = std::min(ready.size(), bytes.size());
    std::copy_n(ready.data(), count, bytes.data());
    bytes = bytes.subspan(count);
    offset_ += count;
  }
}

void ContainerReader::Cursor::load_segment() {
  const std::uint64_t index = offset_ / kSegmentBytes;
  segment_start_ = index * kSegmentBytes;
  segment_.resize(
      std::min<std::uint64_t>(kSegmentBytes, reader_.checksums_offset_ - segment_start_));
  Digest expected{};
  reader_.source_.read(segment_start_, segment_);
  reader_.source_.read(reader_.checksums_offset_ + index * sizeof(Digest), expected);
  if (digest(segment_) != expected) {
    reject_damaged("bytes ", segment_start_, " to ", segment_start_ + segment_.size(),
                   " do not match their checksum");
  }
}

}  // namespace tightkv::detail
