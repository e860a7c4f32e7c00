#include "storage/container.h"

#include "common/arithmetic.h"
#include "storage/json.h"

namespace tightkv::detail {
namespace {

constexpr std::string_view kFormatName = "tightkv";
constexpr TensorType kChecksums{"checksums", "U8", 1, sizeof(Digest)};
constexpr std::uint64_t kLengthBytes = sizeof(std::uint64_t);  // Of the header's length.
constexpr std::uint64_t kMostHeaderBytes = 4 << 20;
constexpr std::uint64_t kDataAlignment = 64;

Json describe(const TensorType& type, std::uint64_t rows, std::uint64_t begin) {
  return Json::Object{
      {"dtype", type.dtype},
      {"shape", type.columns == 1 ? Json::List{rows} : Json::List{rows, type.columns}},
      {"data_offsets", Json::List{begin, begin + rows * type.row_bytes()}}};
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

void check_version(const Json& header) {
  if (header.object() == nullptr) reject_damaged("its header is not a JSON object");
  const Json& metadata = header["__metadata__"];
  if (metadata["format"] != Json(kFormatName)) {
    reject("is not a tightkv file: its format is ", metadata["format"].brief(), ", expected \"",
           kFormatName, "\"; pass a file that save() wrote");
  }
  if (metadata["version"] != Json(std::to_string(kSnapshotVersion))) {
    reject("has format version ", metadata["version"].brief(), ", but this release reads ",
           kSnapshotVersion, "; if it comes from a newer one, upgrade tightkv");
  }
}

/// Finds the tensor that must start `begin` bytes into the data, and returns its rows.
std::uint64_t rows_of(const Json& header, const TensorType& type, std::uint64_t begin) {
  constexpr std::uint64_t kMostRows = std::uint64_t{1} << 48;  // No offset can then overflow.
  const Json& entry = header[type.name];
  const Json::List* shape = entry["shape"].list();
  if (shape != nullptr && !shape->empty() && shape->front().scalar().is_number_unsigned()) {
    const auto rows = shape->front().scalar().get<std::uint64_t>();
    if (rows <= kMostRows && entry == describe(type, rows, begin)) return rows;
  }
  reject_damaged("its tensor \"", type.name, "\" is missing, or has another type or place");
}

}  // namespace

ContainerWriter::ContainerWriter(Sink& sink, std::string_view settings,
                                 std::span<const TensorType> types,
                                 std::span<const std::uint64_t> rows)
    : sink_(sink) {
  Json::Object header;
  header["__metadata__"] = Json::Object{{"format", kFormatName},
                                        {"version", std::to_string(kSnapshotVersion)},
                                        {"settings", settings}};
  std::uint64_t data_bytes = 0;
  for (std::size_t i = 0; i < types.size(); ++i) {
    header[std::string(types[i].name)] = describe(types[i], rows[i], data_bytes);
    data_bytes += rows[i] * types[i].row_bytes();
  }
  // The header counts the segments, of which it fills some itself. So it gets room for any count.
  Json& checksums = header[std::string(kChecksums.name)];
  checksums = describe(kChecksums, data_bytes + kMostHeaderBytes, data_bytes);
  const std::uint64_t start = round_up(kLengthBytes + Json(header).text().size(), kDataAlignment);
  const std::uint64_t length = start - kLengthBytes;
  if (length > kMostHeaderBytes) {
    refuse("the cache's settings take ", settings.size(), " bytes, but a snapshot has room for ",
           kMostHeaderBytes, "; use a shorter identity");
  }
  const std::uint64_t segments = ceil_div(start + data_bytes, kSegmentBytes);
  checksums = describe(kChecksums, segments, data_bytes);
  std::string text = Json(header).text();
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

ContainerReader::ContainerReader(const Source& source, std::span<const TensorType> types)
    : source_(source) {
  const std::string text = read_header(source);
  const Json header = Json::parse(text);
  check_version(header);

  const std::uint64_t start = kLengthBytes + text.size();
  std::uint64_t end = start;
  for (const TensorType& type : types) {
    extents_.push_back({end, rows_of(header, type, end - start)});
    end += extents_.back().rows * type.row_bytes();
  }
  checksums_offset_ = end;
  const std::uint64_t segments = rows_of(header, kChecksums, end - start);
  if (segments != ceil_div(end, kSegmentBytes)) {
    reject_damaged("it has ", segments, " checksums for ", end, " bytes");
  }
  if (const std::uint64_t size = end + segments * sizeof(Digest); size != source.size()) {
    reject(size > source.size() ? "is cut short" : "is too long", ": it has ", source.size(),
           " bytes, but its header says ", size, "; copy it again, or compute it again");
  }

  std::string verified(text.size(), ' ');
  Cursor(*this, kLengthBytes).read(std::as_writable_bytes(std::span(verified)));
  if (verified != text) reject_damaged("it changed while being read");
  const Json::Scalar& settings = header["__metadata__"]["settings"].scalar();
  if (!settings.is_string()) reject_damaged("it has no settings");
  settings_ = settings.get<std::string>();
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
