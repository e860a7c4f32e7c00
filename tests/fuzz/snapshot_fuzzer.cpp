// Whatever the bytes, loading either refuses them or gives a sequence that is safe to use.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "common/arithmetic.h"
#include "kernels/kernels.h"
#include "reference.h"
#include "storage/container.h"
#include "storage/version_1.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace tightkv::detail {

namespace scalar {
extern const Kernels kKernels;
}

const Kernels& active_kernels() { return scalar::kKernels; }

namespace {

/// Takes the end of the file for its checksums, and makes them right.
void repair_checksums(std::span<std::byte> file) {
  const std::size_t segments = ceil_div(file.size(), kSegmentBytes + sizeof(Digest));
  if (file.size() <= segments * sizeof(Digest)) return;
  std::span<std::byte> rest = file.first(file.size() - segments * sizeof(Digest));
  for (std::byte* checksum = rest.data() + rest.size(); !rest.empty(); checksum += sizeof(Digest)) {
    const std::span<std::byte> segment = rest.first(std::min(rest.size(), kSegmentBytes));
    std::memcpy(checksum, digest(segment).data(), sizeof(Digest));
    rest = rest.subspan(segment.size());
  }
}

/// Numbers that are not finite, and lengths at the limit, are refused when they are met.
template <class Call>
void unless_refused(const Call& call) {
  try {
    call();
  } catch (const std::invalid_argument&) {
  }
}

void exercise(const Cache& cache, Sequence& sequence) {
  for (int layer = 0; layer < 2; ++layer) static_cast<void>(sequence.read(layer, 0));
  unless_refused([&] { sequence.fork().evict(0.5); });
  for (int layer = 0; layer < 2; ++layer) {
    test::Step step(0, 3, cache.options().layers[layer], 2);
    unless_refused([&] { step.attend(sequence, layer); });
  }
  unless_refused([&] { sequence.remove(1, 9, true); });
  unless_refused([&] { sequence.remove(30, 33); });
  unless_refused([&] { sequence.rollback(20); });
  unless_refused([&] { sequence.evict(0.7); });
  // What was accepted must still be acceptable.
  if (cache.from_bytes(sequence.to_bytes()).length() != sequence.length()) std::abort();
}

/// The cache whose policy the header names, or else the last.
const Cache& cache_for(std::span<const std::byte> snapshot) {
  static const std::vector<Cache> caches = [] {
    std::vector<Cache> all;
    for (const test::Version1& saved : test::kVersion1) {
      CacheOptions options = saved.cache().options();
      options.policy->summaries = 4;
      all.emplace_back(options);
    }
    return all;
  }();
  const auto header =
      std::string_view(reinterpret_cast<const char*>(snapshot.data()), snapshot.size())
          .substr(0, 2048);
  return *std::find_if(caches.begin(), caches.end() - 1, [&](const Cache& cache) {
    return header.find(cache.options().policy->name) != std::string_view::npos;
  });
}

void try_to_load(std::span<const std::byte> snapshot) {
  const Cache& cache = cache_for(snapshot);
  std::optional<Sequence> sequence;
  try {
    sequence = cache.from_bytes(snapshot);
  } catch (const SnapshotError&) {
  }
  if (sequence) exercise(cache, *sequence);
  sequence.reset();
  if (cache.stats().bytes != 0) std::abort();
}

/// Replaces a snapshot that loads with what this release writes of it, and returns its new size.
/// It may first close a gap, which brings in the columns of an edited sequence, or go on and evict,
/// which brings in balances and summaries.
std::size_t save_again(std::span<std::byte> room, std::size_t size, unsigned seed) {
  const std::span snapshot = room.first(size);
  repair_checksums(snapshot);
  try {
    const Cache& cache = cache_for(snapshot);
    Sequence sequence = cache.from_bytes(snapshot);
    if (seed % 3 == 0) {
      test::Step step(0, 80, cache.options().layers[0], 2);
      for (std::size_t i = 0; i < step.k.data.size(); i += 8) step.k.data[i] *= 30;
      unless_refused([&] { step.attend(sequence); });
      unless_refused([&] { sequence.evict(0.6); });
    }
    const std::int64_t start = seed / 2 % 200;
    if (seed % 2 == 0) unless_refused([&] { sequence.remove(start, start + 3, true); });
    const std::vector<std::byte> again = sequence.to_bytes();
    if (again.size() > room.size()) return size;
    std::copy(again.begin(), again.end(), room.begin());
    return again.size();
  } catch (const SnapshotError&) {
    return size;
  }
}

}  // namespace
}  // namespace tightkv::detail

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::unique_ptr<std::byte[]> copy(new std::byte[size]);
  const std::span snapshot(copy.get(), size);
  std::memcpy(snapshot.data(), data, size);
  tightkv::detail::repair_checksums(snapshot);
  tightkv::detail::try_to_load(snapshot);
  return 0;
}

/// The seeds are of version 1, so some mutations only bring a file up to the newest. Most of a file
/// is numbers that mean little, and most changes of size are refused at once. So most of the others
/// keep the size, and aim at the header or at the tables that follow it.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  constexpr std::size_t kTableBytes = 512;
  if (seed % 16 == 8) {
    return tightkv::detail::save_again(std::as_writable_bytes(std::span(data, most)), size,
                                       seed / 16);
  }
  std::uint64_t header = 0;
  if (size >= sizeof header) std::memcpy(&header, data, sizeof header);
  if (seed % 16 == 0 || header == 0 || header >= size ||
      size - header < sizeof header + kTableBytes) {
    return LLVMFuzzerMutate(data, size, most);
  }
  std::span target(data, size);
  if (seed % 2 == 1) target = target.subspan(sizeof header + header, kTableBytes);
  if (seed % 8 == 2) target = target.subspan(sizeof header, header);
  LLVMFuzzerMutate(target.data(), target.size(), target.size());
  return size;
}
