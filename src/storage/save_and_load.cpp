// The public calls that write and read snapshots.
#include "storage/late_identity.h"
#include "storage/snapshot.h"
#include "tightkv/cache.h"

namespace tightkv {
namespace {

void write_to(detail::Sink& sink, const std::optional<std::string>& identity,
              const Sequence& sequence, std::span<const std::byte> extra) {
  const detail::LockedSequence self(sequence);
  CacheOptions options = self->cache->options;
  if (identity) options.identity = *identity;
  write_snapshot(sink, *self->cache, detail::Settings(options),
                 {self->layers, self->protected_positions}, extra);
}

Sequence read_from(const detail::Source& source, const Cache& owner,
                   std::vector<std::byte>* extra) {
  const auto& cache = detail::Access::state(owner);
  std::vector<std::byte> found;
  const detail::OwnedContents owned(
      cache, read_snapshot(source, *cache, detail::Settings(cache->options), found));
  Sequence sequence = sequence_from(cache, owned.contents());
  if (extra != nullptr) *extra = std::move(found);
  return sequence;
}

/// Calls `read(source)`, and adds the file's name to any complaint about it.
template <class Read>
auto with_file(const std::filesystem::path& path, const Read& read) {
  try {
    return read(detail::FileSource(path));
  } catch (const SnapshotError& error) {
    throw SnapshotError(detail::message(path.string(), ": ", error.what()));
  }
}

}  // namespace

void detail::save_as(const std::optional<std::string>& identity, const Sequence& sequence,
                     const std::filesystem::path& path, std::span<const std::byte> extra) {
  FileSink sink(system::file_to_replace(path));
  write_to(sink, identity, sequence, extra);
  sink.file.commit(/*durable=*/true);
}

std::vector<std::byte> detail::to_bytes_as(const std::optional<std::string>& identity,
                                           const Sequence& sequence,
                                           std::span<const std::byte> extra) {
  MemorySink sink;
  write_to(sink, identity, sequence, extra);
  return std::move(sink.written);
}

void Sequence::save(const std::filesystem::path& path, std::span<const std::byte> extra) const {
  detail::save_as(std::nullopt, *this, path, extra);
}

std::vector<std::byte> Sequence::to_bytes(std::span<const std::byte> extra) const {
  return detail::to_bytes_as(std::nullopt, *this, extra);
}

Sequence Cache::load(const std::filesystem::path& path, std::vector<std::byte>* extra) const {
  return with_file(path,
                   [&](const detail::Source& source) { return read_from(source, *this, extra); });
}

Sequence Cache::from_bytes(std::span<const std::byte> snapshot,
                           std::vector<std::byte>* extra) const {
  return read_from(detail::MemorySource(snapshot), *this, extra);
}

std::string snapshot_settings(const std::filesystem::path& path) {
  return with_file(path, detail::read_snapshot_settings);
}

}  // namespace tightkv
