#include "storage/prefix/named/entry.h"

#include <algorithm>
#include <array>

#include "storage/container.h"

namespace tightkv::detail {
namespace {

constexpr int kNamedVersion = 2;
constexpr std::array<TensorType, 3> kNamedTensors{
    {{"sizes", kI64}, {"names", kU8, sizeof(Name)}, {"blobs", kU8}}};

std::string text_of(EntryKind kind) { return std::to_string(static_cast<int>(kind)); }

std::string_view value_in(const Metadata& metadata, std::string_view key) {
  const auto found = metadata.find(key);
  return found != metadata.end() ? found->second : std::string_view();
}

}  // namespace

Digest key_of(EntryKind kind, const Name& name) { return digest_of(name, kind); }

std::size_t NewEntry::bytes() const {
  std::size_t total = 0;
  for (const Bytes& blob : blobs) total += blob.size();
  return total;
}

Bytes NewEntry::serialized() const {
  std::vector<std::uint64_t> sizes;
  sizes.reserve(blobs.size());
  for (const Bytes& blob : blobs) sizes.push_back(blob.size());
  const Metadata metadata{
      {"kind", text_of(kind)}, {"about", printable(about)}, {"lasting", lasting ? "1" : "0"}};
  const std::array<std::uint64_t, 3> rows{sizes.size(), names.size(), bytes()};
  MemorySink sink;
  ContainerWriter writer(sink, kNamedVersion, metadata, kNamedTensors, rows);
  writer.write(std::as_bytes(std::span(sizes)));
  writer.write(std::as_bytes(std::span(names)));
  for (const Bytes& blob : blobs) writer.write(blob);
  writer.finish();
  return std::move(sink.written);
}

NamedEntry::NamedEntry(Bytes bytes, EntryKind kind) : bytes_(std::move(bytes)) {
  const MemorySource source(bytes_);
  const ContainerReader container(source, kNamedVersion);
  container.verify();
  if (value_in(container.metadata(), "kind") != text_of(kind))
    reject("is of another kind than its key says");
  lasting = value_in(container.metadata(), "lasting") != "0";
  const std::vector<Extent> extents = container.locate(kNamedTensors);
  std::vector<std::uint64_t> sizes(extents[0].rows);
  names.resize(extents[1].rows);
  source.read(extents[0].offset, std::as_writable_bytes(std::span(sizes)));
  source.read(extents[1].offset, std::as_writable_bytes(std::span(names)));
  std::span<const std::byte> rest = std::span(bytes_).subspan(extents[2].offset, extents[2].rows);
  for (const std::uint64_t size : sizes) {
    if (size > rest.size()) reject_damaged("it lists more bytes than it holds");
    blobs.push_back(rest.first(size));
    rest = rest.subspan(size);
  }
}

std::size_t shared_names(std::span<const Name> a, std::span<const Name> b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

}  // namespace tightkv::detail
