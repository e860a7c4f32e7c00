#include "lanes/filing.h"

#include <array>
#include <functional>
#include <utility>

#include "lanes/working_set.h"

namespace tightkv::detail {
namespace {

/// So many pages of a lane are written together, and so can be read at a stretch.
constexpr std::size_t kPagesPerExtent = 16;

/// The default policy scores this far back at every step.
constexpr std::int64_t kNearTokens = 2048 + 2 * kPageTokens;

std::size_t extent_bytes_for(const LaneFormat& format) {
  const Page usual{.anchors = static_cast<std::uint8_t>(format.seals() ? 1 : 0), .balanced = true};
  return kPagesPerExtent * PageLayout(format, usual).bytes;
}

const FilePlace& place_of(const Page& filed) { return Block::of(filed.data)->place; }

/// The filed pages from the first on that one read can fetch, with any others between them.
struct Stretch {
  Stretch(const PageFile& file, const LaneFormat& format, std::span<const Page> pages)
      : begin(place_of(pages.front()).offset), end(begin) {
    for (; count < pages.size(); ++count) {
      if (!pages[count].filed || (count != 0 && pages[count].data == pages[count - 1].data))
        continue;
      const std::uint64_t offset = place_of(pages[count]).offset;
      if (offset < end || offset / file.extent_bytes() != begin / file.extent_bytes()) break;
      end = offset + PageLayout(format, pages[count]).bytes;
    }
  }

  std::uint64_t begin;  // In the file.
  std::uint64_t end;
  std::size_t count = 0;  // Of entries.
};

/// Such a page will never change.
bool may_file(const LayerConfig& config, const Page& page) {
  return page.count == kPageTokens && !page.listed && page.anchors <= 1 &&
         page.sealed() == config.format.seals() && page.first >= config.sinks;
}

/// Gives a place in the file to the pages that lack one. The last few wait for more, unless `all`.
void write_pages(Pool& pool, const LayerConfig& config, std::span<const Page> pages, bool all) try {
  std::array<std::byte*, kPagesPerExtent> blocks{};
  std::size_t count = 0;
  std::size_t bytes = 0;
  const auto write = [&] {
    if (count != 0 && pool.file()->may_write()) pool.put_on_file(std::span(blocks).first(count));
    count = bytes = 0;
  };
  for (const Page& page : pages) {
    if (page.filed || !may_file(config, page) || pool.is_on_file(page.data)) continue;
    if (bytes + Pool::size_of(page.data) > pool.file()->extent_bytes()) write();
    blocks[count++] = page.data;
    bytes += Pool::size_of(page.data);
    if (count == blocks.size()) write();
  }
  if (all) write();
} catch (const std::filesystem::filesystem_error&) {
  // The pages are right where they are, and a later call tries again.
}

void replace_with_stub(Pool& pool, Page& page) {
  std::byte* stub = pool.allocate_in_place_of(page.data, 1).release();
  pool.retire(std::exchange(page.data, stub));
  page.filed = true;
}

void file_cold_pages_of(Transaction* transaction, const LayerRef& ref, Lane& lane) {
  Pool& pool = ref.runtime.pool;
  const std::size_t old = is_long(lane) ? page_reaching(lane, ref.layer.length - kNearTokens) : 0;
  // Those of the working set too, so that the file has them in order.
  write_pages(pool, ref.config, std::span(lane.pages).first(old), false);
  std::span<const ChosenPage> chosen = chosen_pages(lane);
  for (std::size_t i = 0; i < lane.pages.size(); ++i) {
    Page& page = lane.pages[i];
    while (!chosen.empty() && chosen.front().index < i) chosen = chosen.subspan(1);
    const bool is_cold =
        i < old && may_file(ref.config, page) && (chosen.empty() || chosen.front().index != i);
    if (page.filed == is_cold || (is_cold && !pool.is_on_file(page.data))) continue;
    if (transaction != nullptr) transaction->edit(lane, i);
    is_cold ? replace_with_stub(pool, page) : bring_back(ref, lane, {i, i + 1});
  }
}

}  // namespace

std::unique_ptr<PageFile> page_file_for(std::span<const LayerConfig> layers,
                                        const std::string& folder) {
  std::size_t extent_bytes = 0;
  for (const LayerConfig& config : layers) {
    if (config.files_pages) extent_bytes = std::max(extent_bytes, extent_bytes_for(config.format));
  }
  return extent_bytes != 0 ? std::make_unique<PageFile>(system::path_of(folder), extent_bytes)
                           : nullptr;
}

std::span<const Page> fetched(const Pool& pool, const LaneFormat& format,
                              std::span<const Page> pages, Scratch& scratch) {
  const PageFile* file = pool.file();
  if (file == nullptr || std::none_of(pages.begin(), pages.end(), std::mem_fn(&Page::filed)))
    return pages;
  const std::span<Page> copies = scratch.span<Page>(pages.size());
  std::copy(pages.begin(), pages.end(), copies.begin());
  for (std::size_t i = 0; i < pages.size();) {
    if (!pages[i].filed) {
      ++i;
      continue;
    }
    const Stretch stretch(*file, format, pages.subspan(i));
    const std::span<std::byte> bytes = scratch.span<std::byte>(stretch.end - stretch.begin);
    file->read(stretch.begin, bytes);
    for (const std::size_t end = i + stretch.count; i < end; ++i) {
      if (!pages[i].filed) continue;
      const FilePlace& place = place_of(pages[i]);
      copies[i].data = &bytes[place.offset - stretch.begin];
      copies[i].filed = false;
      file->verify(place, {copies[i].data, PageLayout(format, pages[i]).bytes});
    }
  }
  return copies;
}

void bring_back(const LayerRef& ref, Lane& lane, const PageRange& range) {
  Pool& pool = ref.runtime.pool;
  for (std::size_t i = range.begin; i < range.end; ++i) {
    if (!lane.pages[i].filed) continue;
    std::byte* const stub = lane.pages[i].data;
    const std::size_t bytes = PageLayout(ref.config.format, lane.pages[i]).bytes;
    const FilePlace& place = place_of(lane.pages[i]);
    Pool::NewBlock block = pool.allocate_in_place_of(stub, bytes);
    pool.file()->read(place.offset, {block.get(), bytes});
    pool.file()->verify(place, {block.get(), bytes});
    std::byte* const data = block.release();
    for (std::size_t next = i; next < lane.pages.size() && lane.pages[next].data == stub; ++next) {
      lane.pages[next].data = data;
      lane.pages[next].filed = false;
    }
    pool.retire(stub);
  }
}

void bring_back_tail(Transaction& transaction, const LayerRef& ref, Lane& lane) {
  if (lane.pages.empty() || !lane.pages.back().filed) return;
  std::size_t first = lane.pages.size() - 1;
  while (first != 0 && lane.pages[first - 1].data == lane.pages.back().data) --first;
  transaction.edit(lane, first);
  bring_back(ref, lane, {first, first + 1});
}

void file_cold_pages(Transaction* transaction, const LayerRef& ref) {
  if (!ref.config.files_pages) return;
  for (Lane& lane : ref.layer.lanes) file_cold_pages_of(transaction, ref, lane);
}

void file_all_pages(Runtime& runtime, const LayerConfig& config, Lane& lane) {
  if (!config.files_pages) return;
  write_pages(runtime.pool, config, lane.pages, true);
  for (Page& page : lane.pages) {
    if (!page.filed && may_file(config, page) && runtime.pool.is_on_file(page.data))
      replace_with_stub(runtime.pool, page);
  }
}

}  // namespace tightkv::detail
