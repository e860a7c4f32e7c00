#include "eviction/query_sample.h"

#include <cstring>
#include <limits>

namespace tightkv::detail {
namespace {

constexpr int kSampleRows = 64;

// Where a question's tokens stand: so far past the end, and spread over so many positions.
constexpr int kQuestionGap = 8;
constexpr int kQuestionTokens = 32;

/// The start of a kQuerySample block. The rows follow, in order of priority.
struct SampleHeader {
  std::int32_t rows;
  float softcap;  // In units of log 2.
};

/// Then comes the query, bfloat16 [head_dim]: scaled as kernels take it, and turned to position 0.
struct RowHeader {
  /// The lowest are kept. They are spread evenly, and do not depend on how tokens arrive.
  std::uint32_t priority;
  std::int32_t position;
};

class QuerySample {
 public:
  QuerySample(const LaneFormat& format, const Lane& lane)
      : row_bytes(sizeof(RowHeader) + sizeof(std::uint16_t) * format.queries().dim),
        block_(lane.attachments[kQuerySample]) {
    if (block_ != nullptr) std::memcpy(&header, block_, sizeof header);
  }

  [[nodiscard]] std::size_t offset_of(std::size_t row) const {
    return sizeof header + row * row_bytes;
  }
  [[nodiscard]] const std::byte* row(std::size_t index) const { return block_ + offset_of(index); }

  [[nodiscard]] RowHeader row_header(int index) const {
    RowHeader found{};
    std::memcpy(&found, row(index), sizeof found);
    return found;
  }

  SampleHeader header{};
  std::size_t row_bytes;

 private:
  const std::byte* block_;
};

/// A row of the old sample, or else of the call.
struct Entrant {
  RowHeader header;
  bool old;
  std::int64_t row;
};

/// `store(entrant, to)` writes the query of a new one.
template <class Store>
void replace_sample(const LayerRef& ref, Lane& lane, std::span<const Entrant> entrants,
                    float softcap, const Store& store) {
  Pool& pool = ref.runtime.pool;
  if (entrants.empty()) return lane.attach(pool, kQuerySample, nullptr);
  const QuerySample old(ref.config.format, lane);
  Pool::NewBlock block = pool.allocate(old.offset_of(entrants.size()));
  const SampleHeader header{static_cast<std::int32_t>(entrants.size()), softcap};
  std::memcpy(block.get(), &header, sizeof header);
  std::byte* to = block.get() + sizeof header;
  for (const Entrant& entrant : entrants) {
    if (entrant.old) {
      std::memcpy(to, old.row(entrant.row), old.row_bytes);
    } else {
      std::memcpy(to, &entrant.header, sizeof(RowHeader));
      store(entrant, to + sizeof(RowHeader));
    }
    to += old.row_bytes;
  }
  lane.attach(pool, kQuerySample, std::move(block));
}

void sample_in_lane(const LayerRef& ref, const Queries& queries, int head) {
  Lane& lane = ref.layer.lanes[head];
  const QuerySample old(ref.config.format, lane);
  const std::uint32_t bar = old.header.rows == kSampleRows
                                ? old.row_header(kSampleRows - 1).priority
                                : std::numeric_limits<std::uint32_t>::max();
  const std::int64_t start = queries.length - queries.tokens();
  Scratch scratch;
  auto* entrants = scratch.take<Entrant>(queries.rows() + kSampleRows);
  std::ptrdiff_t count = 0;
  for (std::int64_t row = std::max<std::int64_t>(ref.config.sinks - start, 0) * queries.group;
       row < queries.rows(); ++row) {
    const std::uint32_t priority = golden_fraction(start * queries.group + row);
    if (priority >= bar) continue;
    entrants[count++] = {
        {priority, static_cast<std::int32_t>(start + row / queries.group)}, false, row};
  }
  if (count == 0) return;
  for (int row = 0; row < old.header.rows; ++row)
    entrants[count++] = {old.row_header(row), true, row};
  const std::span kept(entrants, std::min<std::ptrdiff_t>(count, kSampleRows));
  std::partial_sort(
      entrants, entrants + kept.size(), entrants + count,
      [](const Entrant& a, const Entrant& b) { return a.header.priority < b.header.priority; });

  const Kernels& kernels = ref.runtime.kernels;
  const float softcap = queries.softcap * std::numbers::log2e_v<float>;
  replace_sample(ref, lane, kept, softcap, [&](const Entrant& entrant, std::byte* to) {
    Scratch own;
    const LoadedQueries query(kernels, queries, head, entrant.row, 1, own);
    if (const Rope* rope = ref.config.rotary()) {
      kernels.turn(*rope, -std::int64_t{entrant.header.position}, query.data, 1, query.width);
    }
    kernels.store_row(query.data, ref.config.format.queries().dim, to, DType::kBFloat16, 1);
  });
}

}  // namespace

void sample_queries(const LayerRef& ref, const Queries& queries) {
  for (int head = 0; head < ref.config.heads; ++head) sample_in_lane(ref, queries, head);
}

void trim_query_sample(const LayerRef& ref) {
  for (Lane& lane : ref.layer.lanes) {
    const QuerySample old(ref.config.format, lane);
    Scratch scratch;
    auto* kept = scratch.take<Entrant>(kSampleRows);
    int count = 0;
    for (int row = 0; row < old.header.rows; ++row) {
      if (old.row_header(row).position < ref.layer.length) kept[count++] = {{}, true, row};
    }
    if (count == old.header.rows) continue;
    replace_sample(ref, lane, std::span(kept, count), old.header.softcap,
                   [](const Entrant&, std::byte*) {});
  }
}

QueryRows sample_as_questions(const LayerRef& ref, const Lane& lane, Scratch& scratch) {
  const SideFormat shape = ref.config.format.queries();
  const QuerySample sample(ref.config.format, lane);
  const int count = sample.header.rows;
  auto* rows = scratch.take<float>(static_cast<std::size_t>(count) * shape.width);
  auto* newest = scratch.take<std::int32_t>(count);
  for (int i = 0; i < count; ++i) {
    float* row = rows + std::ptrdiff_t{i} * shape.width;
    ref.runtime.kernels.load_row(sample.row(i) + sizeof(RowHeader), DType::kBFloat16, 1, shape.dim,
                                 row);
    if (const Rope* rope = ref.config.rotary()) {
      ref.runtime.kernels.turn(*rope, ref.layer.length + kQuestionGap + i % kQuestionTokens, row, 1,
                               shape.width);
    }
    newest[i] = static_cast<std::int32_t>(ref.layer.length);
  }
  return {rows,
          count,
          scratch.zeros<std::int32_t>(count),
          newest,
          sample.header.softcap,
          ref.config.rotary()};
}

bool valid_query_sample(const LaneFormat& format, const Lane& lane) {
  std::byte* block = lane.attachments[kQuerySample];
  if (block == nullptr) return true;
  if (Pool::size_of(block) < sizeof(SampleHeader)) return false;
  const QuerySample sample(format, lane);
  return sample.header.rows >= 1 && sample.header.rows <= kSampleRows &&
         Pool::size_of(block) == sample.offset_of(sample.header.rows);
}

}  // namespace tightkv::detail
