#include "lanes/gather.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/prefetch.h"
#include "lanes/filing.h"

namespace tightkv::detail {
namespace {

/// Copies that wait for a kernel together. They stay in the second-level cache.
constexpr std::size_t kCopiesPerCall = 8;

/// So many bytes of filed pages are fetched at a time, to stay in that cache too.
constexpr std::size_t kBytesPerFetch = std::size_t{320} << 10;
constexpr std::size_t kFewestPagesPerFetch = 8;

/// Turning a page's keys costs about what preparing so many query rows for them does.
constexpr std::size_t kRowsWorthTurningKeys = 16;

bool continues_block(const Page& entry, const Page& next) {
  return next.data == entry.data && next.start >= entry.stop() && next.stretch == entry.stretch;
}

/// The entries at the end of `pages` that one copy can hold.
std::span<const Page> last_pieces(std::span<const Page> pages) {
  std::size_t first = pages.size() - 1;
  while (first != 0 && continues_block(pages[first - 1], pages[first]) &&
         std::abs(std::int64_t{pages[first - 1].turn} - pages.back().turn) <= kMostTurnApart) {
    --first;
  }
  return pages.subspan(first);
}

/// Pages of one format, which it passes to the kernel whenever it has no room for another copy.
class PageBatch {
 public:
  PageBatch(const Kernels& kernels, const LaneFormat& format, const QueryRows& queries,
            const SoftmaxState& state, std::size_t most_pages, Scratch& scratch)
      : kernels_(kernels),
        format_(format),
        queries_(queries),
        state_(state),
        pages_(scratch.span<Page>(most_pages)),
        numbers_(scratch.span<std::int32_t>(most_pages)),
        copy_bytes_(largest_page(format)),
        copies_(scratch.take<std::byte>(kCopiesPerCall * copy_bytes_)) {}

  [[nodiscard]] const LaneFormat& format() const { return format_; }

  /// Pages come from the newest to the oldest, which is how the kernel likes to read them.
  /// `number` is the line of their page weights.
  void add(const Page& page, std::size_t number) {
    pages_[pages_.size() - ++count_] = page;
    numbers_[pages_.size() - count_] = static_cast<std::int32_t>(number);
  }

  PageView add_copy(Page shape, std::size_t number) {
    if (copies_used_ == kCopiesPerCall) attend();
    shape.data = copies_ + copies_used_++ * copy_bytes_;
    add(shape, number);
    return {format_, shape};
  }

  void attend() {
    queries_.page_weights.numbers = numbers_.last(count_).data();
    if (count_ != 0) kernels_.attend(format_, pages_.last(count_), queries_, state_);
    count_ = copies_used_ = 0;
  }

 private:
  static std::size_t largest_page(const LaneFormat& format) {
    return std::max(
        PageLayout(format, {.listed = true}).bytes,
        PageLayout(format, {.anchors = kMaxAnchors, .listed = true, .balanced = true}).bytes);
  }

  const Kernels& kernels_;
  LaneFormat format_;
  QueryRows queries_;
  const SoftmaxState& state_;
  std::span<Page> pages_;
  std::span<std::int32_t> numbers_;
  std::size_t copy_bytes_;
  std::byte* copies_;
  std::size_t count_ = 0;
  std::size_t copies_used_ = 0;
};

/// One entry for all the slots from the first piece's to the last one's, with holes between them.
Page spanning(std::span<const Page> pieces) {
  Page whole = pieces.back();
  whole.first = pieces.front().first;
  whole.start = pieces.front().start;
  whole.count = static_cast<std::uint8_t>(pieces.back().stop() - whole.start);
  whole.shift = 0;
  whole.listed = true;
  whole.gaps = 0;
  for (std::size_t i = 1; i < pieces.size(); ++i) {
    whole.gaps |=
        (std::uint64_t{1} << pieces[i].start) - (std::uint64_t{1} << pieces[i - 1].stop());
  }
  return whole;
}

/// A hole has the position of the token before it.
void list_positions(const PageView& block, std::span<const Page> pieces, const PageView& copy) {
  PageView piece = block;
  int slot = copy.start;
  for (const Page& entry : pieces) {
    static_cast<Page&>(piece) = entry;
    for (; slot < entry.start; ++slot) copy.positions[slot] = copy.positions[slot - 1];
    for (; slot < entry.stop(); ++slot) copy.positions[slot] = piece.position(slot);
  }
}

void copy_as_stored(std::span<const Page> pieces, std::size_t number, PageBatch& batch) {
  const PageLayout layout(batch.format(), pieces.back());
  const PageView block(layout, batch.format().dtype, pieces.back());
  const PageView copy = batch.add_copy(spanning(pieces), number);
  std::memcpy(copy.anchor_ids, block.anchor_ids, layout.bytes - layout.anchor_ids);
  list_positions(block, pieces, copy);
}

/// The copy's keys are float32, and all have the last piece's turn.
void copy_with_keys_turned(const Kernels& kernels, const LaneFormat& format, const Rope& rope,
                           std::span<const Page> pieces, std::size_t number, PageBatch& batch) {
  const PageLayout layout(format, pieces.back());
  PageView block(layout, format.dtype, pieces.back());
  prefetch(block.data, layout.bytes);
  Page shape = spanning(pieces);
  shape.capacity = kPageTokens;
  shape.balanced = false;
  if (block.values.bits == 0) shape.anchors = 0;
  const PageView copy = batch.add_copy(shape, number);
  list_positions(block, pieces, copy);

  block.start = shape.start;
  block.count = shape.count;
  std::array<std::int32_t, kPageTokens> turns{};
  for (const Page& piece : pieces)
    std::fill_n(&turns[piece.start], piece.count, piece.turn - shape.turn);
  kernels.turn_keys_apart(block, rope, turns.data(), reinterpret_cast<float*>(copy.keys.matrix));
  if (block.values.bits == 0) {
    return kernels.decode(block, Side::kValues, reinterpret_cast<float*>(copy.values.matrix));
  }
  if (shape.anchors > 1) std::copy_n(block.anchor_ids, kPageTokens, copy.anchor_ids);
  std::memcpy(copy.values.scales, block.values.scales, layout.values.end - layout.values.scales);
}

void attend_pieces(const Kernels& kernels, const LaneFormat& lane_format, bool eight_bits,
                   std::span<const Page> pages, const QueryRows& queries,
                   const SoftmaxState& state) {
  const LaneFormat format = lane_format.at(eight_bits ? Precision::kEightBits : Precision::kFormat);
  LaneFormat float_keys = format;
  float_keys.keys.bits = 0;
  float_keys.dtype = DType::kFloat32;
  Scratch scratch;
  PageBatch stored(kernels, format, queries, state, pages.size(), scratch);
  PageBatch turned(kernels, float_keys, queries, state, kCopiesPerCall, scratch);
  while (!pages.empty()) {
    const std::span<const Page> pieces = last_pieces(pages);
    const std::size_t last = pages.size() - 1;
    pages = pages.first(pages.size() - pieces.size());
    if ((pieces.back().precision == Precision::kEightBits) != eight_bits) continue;
    const auto moved_apart = [&](const Page& piece) { return piece.turn != pieces.back().turn; };
    if (pieces.size() > 1 && std::none_of(pieces.begin(), pieces.end(), moved_apart)) {
      copy_as_stored(pieces, last, stored);
    } else if (pieces.size() > 2 && pieces.size() * (queries.count + 1) > kRowsWorthTurningKeys) {
      copy_with_keys_turned(kernels, format, *queries.rope, pieces, last, turned);
    } else {
      for (std::size_t i = pieces.size(); i-- > 0;) stored.add(pieces[i], pages.size() + i);
    }
  }
  stored.attend();
  turned.attend();
}

void attend_in_memory(const Kernels& kernels, const LaneFormat& format, std::span<const Page> pages,
                      const QueryRows& queries, const SoftmaxState& state) {
  bool in_pieces = false;
  bool eight_bits = false;
  for (std::size_t i = 0; i < pages.size(); ++i) {
    in_pieces |= i != 0 && pages[i].data == pages[i - 1].data;
    eight_bits |= pages[i].precision == Precision::kEightBits;
  }
  if (!in_pieces && !eight_bits) return kernels.attend(format, pages, queries, state);
  attend_pieces(kernels, format, false, pages, queries, state);
  if (eight_bits) attend_pieces(kernels, format, true, pages, queries, state);
}

}  // namespace

void attend_pages(const Runtime& runtime, const LaneFormat& format, std::span<const Page> pages,
                  QueryRows queries, const SoftmaxState& state) {
  if (runtime.pool.file() == nullptr)
    return attend_in_memory(runtime.kernels, format, pages, queries, state);
  const PageWeights weights = queries.page_weights;
  while (!pages.empty()) {
    std::size_t first = pages.size();
    for (std::size_t bytes = 0;
         first != 0 && (bytes < kBytesPerFetch || pages.size() - first < kFewestPagesPerFetch);) {
      if (pages[--first].filed) bytes += PageLayout(format, pages[first]).bytes;
    }
    Scratch scratch;
    queries.page_weights = weights.from_page(first);
    attend_in_memory(runtime.kernels, format,
                     fetched(runtime.pool, format, pages.subspan(first), scratch), queries, state);
    pages = pages.first(first);
  }
}

void weigh_pages(const LayerRef& ref, std::span<const Page> pages, const QueryRows& queries,
                 Reduction reduction, float* weights) {
  Scratch scratch;
  const LaneFormat& format = ref.config.format;
  ref.runtime.kernels.weigh(format, fetched(ref.runtime.pool, format, pages, scratch), queries,
                            reduction, weights);
}

}  // namespace tightkv::detail
