#include "store/contents.h"

#include <algorithm>
#include <cmath>

#include "buffer/hooks.h"
#include "common/executor.h"
#include "formats/format.h"
#include "graph/inputs.h"
#include "store/plain_rows.h"

namespace tightkv::llama {
namespace {

/// A cache's pages, for as long as it is locked.
struct LockedPages {
  explicit LockedPages(CacheBuffer& owner)
      : lock(owner.mutex), threads(owner.team.size()), pages(*owner.cache_if_started()->pages()) {}

  std::lock_guard<std::mutex> lock;
  detail::ThreadsForCall threads;
  PagedCells& pages;
};

/// Each bit halves the error.
double rounding_at(double bits) { return 2 / std::exp2(bits); }

/// The root of the mean square of several rows' differences, each as a share of its length.
class Difference {
 public:
  void add(std::span<const float> found, std::span<const float> stored) {
    double error = 0;
    double size = 0;
    for (std::size_t i = 0; i < found.size(); ++i) {
      error += std::pow(found[i] - stored[i], 2);
      size += (std::pow(found[i], 2) + std::pow(stored[i], 2)) / 2;
    }
    sum_ += error == 0 ? 0 : error / size;
    ++rows_;
  }

  [[nodiscard]] double value() const { return std::sqrt(sum_ / rows_); }

 private:
  double sum_ = 0;
  int rows_ = 0;
};

std::vector<float> numbers_at(const Sequence& sequence, const Cache& cache, Part part,
                              std::int64_t position) {
  std::vector<float> numbers(row_size(cache, part));
  const std::optional out(MutableTensor::contiguous(numbers.data(), DType::kFloat32, 1,
                                                    heads_of(cache, part), dim_of(cache, part)));
  sequence.read_range(part.layer, position, part.side == kKeys ? out : std::nullopt,
                      part.side == kValues ? out : std::nullopt);
  return numbers;
}

/// The position in a step's pages of its token at a depth.
std::int64_t position_in(const Sequence& pages, const FoundStep& step, std::int64_t depth) {
  return pages.length() - std::ssize(step.match.entry->names) + depth - step.start;
}

}  // namespace

bool is_served(const ggml::Tensor& tensor) {
  const CacheBuffer::Member* member = member_of(&tensor);
  const CellCache* cache = member != nullptr ? member->owner->cache_if_started() : nullptr;
  return cache != nullptr && cache->serves(member->part.layer);
}

CacheContents::CacheContents(const ggml::Host& host, const Anatomy& graph)
    : host_(host), graph_(graph) {
  const auto describe = [&](const ggml::Tensor& tensor, std::int64_t how) {
    layout_ = detail::digest_of(layout_, detail::digest_of_text(tensor.name.data()), tensor.type,
                                tensor.ne[0], how);
  };
  for (const RowWrite& write : graph.writes) {
    const ggml::Tensor& tensor = *write.tensor;
    if (!is_served(tensor)) {
      plain_.push_back(&write);
      describe(tensor, write.by_channel ? -1 : -2);
      rounding_ = std::max(rounding_, rounding_at(8.0 * static_cast<double>(tensor.nb[1]) /
                                                  static_cast<double>(tensor.ne[0])));
      continue;
    }
    const auto index = std::find_if(served_.begin(), served_.end(),
                                    [&](const Served& each) { return each.group == write.group; }) -
                       served_.begin();
    if (index == std::ssize(served_)) served_.push_back({member_of(&tensor)->owner, write.group});
    describe(tensor, index);
  }
  for (const ggml::Tensor* tensor : graph.recurrence.tensors) describe(*tensor, -2);
  for (const auto& [owner, group] : served_) {
    const LayerOptions& layer = owner->settings().layers.front();
    const std::array formats{layer.format, layer.value_format.value_or(layer.format)};
    layout_ = detail::digest_of(layout_, formats, layer.recent, owner->settings().skip_values);
    for (const Format format : formats) {
      if (format == Format::kExact) continue;
      recent_ = layer.recent;
      rounding_ = std::max(rounding_, rounding_at(detail::info_of(format).bits));
    }
  }
}

std::string CacheContents::format() const {
  if (!served_.empty())
    return std::string(
        detail::info_of(served_.front().owner->settings().layers.front().format).name);
  return host_.type_name(
      (plain_.empty() ? graph_.recurrence.tensors.front() : plain_.front()->tensor)->type);
}

std::span<const Cell> CacheContents::cells_of(const Line& line, std::size_t group,
                                              std::int64_t start, std::int64_t stop) const {
  return line.cells_of(graph_.groups[group].cache, start, stop);
}

std::optional<Blobs> CacheContents::read(const Line& line, std::int64_t start, std::int64_t stop,
                                         detail::ExcerptForm form) const {
  Blobs blobs{{layout_.begin(), layout_.end()}};
  for (const auto& [owner, group] : served_) {
    const LockedPages locked(*owner);
    const std::optional<detail::Piece> piece =
        locked.pages.piece_of(cells_of(line, group, start, stop));
    std::optional<detail::Bytes> bytes =
        piece ? locked.pages.excerpts().write(*piece, form) : std::nullopt;
    if (!bytes) return std::nullopt;
    blobs.push_back(std::move(*bytes));
  }
  for (const RowWrite* write : plain_)
    blobs.push_back(
        read_rows(*write->tensor, write->by_channel, cells_of(line, write->group, start, stop)));
  return blobs;
}

std::span<const std::byte> CacheContents::rows_of(const FoundStep& step, std::size_t plain) const {
  return step.match.entry->blobs[1 + served_.size() + plain];
}

void CacheContents::check(const FoundStep& step) const {
  const detail::NamedEntry& entry = *step.match.entry;
  bool fits = entry.blobs.size() == 1 + served_.size() + plain_.size() &&
              std::equal(entry.blobs.front().begin(), entry.blobs.front().end(), layout_.begin(),
                         layout_.end());
  for (std::size_t i = 0; fits && i < plain_.size(); ++i)
    fits = rows_of(step, i).size() == entry.names.size() * plain_[i]->tensor->nb[1];
  if (!fits) throw UnfitEntry("it has other layers than its key says", step.match);
}

Sequence CacheContents::pages_of(const FoundStep& step, std::size_t served) const try {
  const detail::NamedEntry& entry = *step.match.entry;
  return served_[served].owner->cache_if_started()->pages()->excerpts().read(
      entry.blobs[1 + served], std::ssize(entry.names));
} catch (const SnapshotError& error) {
  throw UnfitEntry(error.what(), step.match);
}

void CacheContents::write_pages(const Line& line, std::span<const FoundStep> steps,
                                std::int64_t stop, bool too, std::size_t served) const {
  const auto& [owner, group] = served_[served];
  const LockedPages locked(*owner);
  const std::int64_t first = too ? steps.front().start : line.depth;
  std::deque<Sequence> loaded;
  std::vector<detail::Piece> pieces;
  for (const FoundStep& step : steps) {
    if (step.start >= stop) break;
    const Sequence& pages = loaded.emplace_back(pages_of(step, served));
    pieces.push_back({&pages, position_in(pages, step, std::max(first, step.start)),
                      position_in(pages, step, std::min(stop, step.stop()))});
  }
  const std::span<const Cell> cells = line.cells[graph_.groups[group].cache];
  const std::span<const Cell> held = cells.first(cells.size() - line.rows.size());
  std::vector<NewToken> tokens;
  for (std::int64_t i = 0; i < stop - line.depth; ++i)
    tokens.push_back({cells[held.size() + i], input_token(line.rows[i], graph_.tokens)});
  locked.pages.append(held, tokens, std::move(pieces), static_cast<int>(line.depth - first));
  owner->batches.skip({static_cast<const std::int64_t*>(graph_.groups[group].cells->data),
                       static_cast<std::size_t>(graph_.tokens)});
  owner->announce();
}

void CacheContents::write(const Line& line, std::span<const FoundStep> steps, std::int64_t stop,
                          bool too) const {
  for (const FoundStep& step : steps) check(step);
  for (std::size_t served = 0; served < served_.size(); ++served)
    write_pages(line, steps, stop, too, served);
  for (const FoundStep& step : steps) {
    const std::int64_t from = std::max(line.depth, step.start);
    const std::int64_t to = std::min(stop, step.stop());
    for (std::size_t i = 0; from < to && i < plain_.size(); ++i)
      write_rows(*plain_[i]->tensor, plain_[i]->by_channel,
                 cells_of(line, plain_[i]->group, from, to), rows_of(step, i), from - step.start);
  }
}

double CacheContents::difference(const Line& line, const FoundStep& step,
                                 std::int64_t depth) const {
  check(step);
  Difference difference;
  for (std::size_t served = 0; served < served_.size(); ++served) {
    const LockedPages locked(*served_[served].owner);
    const std::optional<detail::Piece> found =
        locked.pages.piece_of(cells_of(line, served_[served].group, depth, depth + 1));
    if (!found) throw std::runtime_error("a key or value is not finite");
    const Sequence stored = pages_of(step, served);
    const Cache& cache = locked.pages.cache();
    for (const Part part : parts_of(cache))
      difference.add(numbers_at(*found->sequence, cache, part, found->start),
                     numbers_at(stored, cache, part, position_in(stored, step, depth)));
  }
  for (std::size_t i = 0; i < plain_.size(); ++i) {
    const auto& [node, tensor, group, by_channel] = *plain_[i];
    const detail::Bytes found =
        read_rows(*tensor, by_channel, cells_of(line, group, depth, depth + 1));
    difference.add(numbers_in(host_, *tensor, by_channel, found, 0),
                   numbers_in(host_, *tensor, by_channel, rows_of(step, i), depth - step.start));
  }
  return difference.value();
}

Blobs CacheContents::read_state(const Line& line) const {
  const Cell cell = graph_.recurrence.first + line.state;
  Blobs blobs;
  for (const ggml::Tensor* tensor : graph_.recurrence.tensors)
    blobs.push_back(read_rows(*tensor, false, {&cell, 1}));
  return blobs;
}

void CacheContents::check_state(const detail::Match& match) const {
  const auto fits = [](std::span<const std::byte> blob, const ggml::Tensor* tensor) {
    return blob.size() == tensor->nb[1];
  };
  if (!std::equal(match.entry->blobs.begin(), match.entry->blobs.end(),
                  graph_.recurrence.tensors.begin(), graph_.recurrence.tensors.end(), fits))
    throw UnfitEntry("it has other states than its key says", match);
}

void CacheContents::write_state(const Line& line, const detail::Match& match) const {
  for (std::size_t i = 0; i < match.entry->blobs.size(); ++i) {
    ggml::Tensor* tensor = graph_.recurrence.tensors[i];
    // This allocates nothing, so it cannot stop half way.
    watch_of(tensor->buffer)
        .stock.set(tensor->buffer, tensor, match.entry->blobs[i].data(),
                   (graph_.recurrence.first + line.state) * tensor->nb[1], tensor->nb[1]);
  }
}

double CacheContents::difference_of_state(const Line& line, const detail::Match& match) const {
  check_state(match);
  const Blobs found = read_state(line);
  Difference difference;
  for (std::size_t i = 0; i < found.size(); ++i) {
    const ggml::Tensor& tensor = *graph_.recurrence.tensors[i];
    difference.add(numbers_in(host_, tensor, false, found[i], 0),
                   numbers_in(host_, tensor, false, match.entry->blobs[i], 0));
  }
  return difference.value();
}

}  // namespace tightkv::llama
