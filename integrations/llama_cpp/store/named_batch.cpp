#include "store/named_batch.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "graph/attention_node.h"

namespace tightkv::llama {
namespace {

template <class Number>
std::span<const Number> numbers_of(const ggml::Tensor& input) {
  return {static_cast<const Number*>(input.data), static_cast<std::size_t>(input.ne[0])};
}

std::vector<CacheInBatch> caches_of(const Anatomy& graph) {
  std::vector<CacheInBatch> caches;
  for (const CellGroup& group : graph.groups) {
    if (group.cache != caches.size()) continue;
    const std::int64_t slices = group.mask->ne[3];
    CacheInBatch& cache = caches.emplace_back(CacheInBatch{
        &group.watch->cache.names, numbers_of<std::int64_t>(*group.cells),
        masks_of(*group.mask, *group.keys, group.lists, graph.tokens / slices, slices)});
    for (Mask& mask : cache.masks) mask.biased = group.biased;
  }
  return caches;
}

std::vector<std::uint8_t> picked_rows(const Anatomy& graph) {
  std::vector<std::uint8_t> picked(graph.tokens);
  for (const ggml::Tensor* pick : graph.picks) {
    if (graph.outputs.empty()) break;
    for (const std::int32_t row : numbers_of<std::int32_t>(*pick)) picked.at(row) = 1;
  }
  return picked;
}

}  // namespace

NamedBatch::NamedBatch(const ggml::Host& own_host, const Anatomy& own_graph,
                       const Identity& own_identity)
    : host(own_host),
      graph(own_graph),
      identity(own_identity),
      store(*graph.store),
      trails(graph.changed.front()->cache.trails),
      layout(CacheContents(host, graph).layout()) {
  recent_ = CacheContents(host, graph).recent().value_or(0);
  const std::vector<StateInBatch> states = read_states();
  const std::vector<detail::Digest> inputs =
      digests_of_tokens(host, graph, detail::digest_of(identity.of_caches, layout, generation()));
  std::vector<Line> lines =
      find_lines(caches_of(graph), states, inputs, recent_ + 2 * detail::kPageTokens);
  const std::vector<std::uint8_t> picked = picked_rows(graph);
  for (Line& line : lines) {
    if (is_named_alike(line)) add_text(std::move(line), picked);
  }
  forget_written();
  for (const Text& text : texts) store.grow(text.trail->tail);
}

NamedBatch::~NamedBatch() { rest(); }

void NamedBatch::rest() noexcept try {
  for (const Text& text : texts) {
    const Line& line = text.line;
    const std::int64_t end = committed_ ? line.end() : line.depth;
    // The store knows of the tokens before its last whole step, or before the end of its tail.
    const std::int64_t known = std::max(start_of_step(end), std::min(text.trail->kept, end));
    const Name last = graph.groups.empty()    ? line.name_before(end)
                      : known >= line.reach() ? line.name_before(known)
                                              : Name{};
    store.rest(text.trail->tail, start_of_step(std::max<std::int64_t>(end - recent_, 0)), last);
  }
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  // A few tokens will be read again.
}

Name NamedBatch::name_of_generation() const {
  return detail::digest_of(detail::digest_of_text("generation"), identity.of_caches, layout);
}

std::uint64_t& NamedBatch::generation() {
  const Name name = name_of_generation();
  if (!trails.generations.contains(name)) {
    std::uint64_t stored = 0;
    const auto entry = store.find_record(name).entry;
    if (entry && entry->blobs.size() == 1 && entry->blobs[0].size() == sizeof(stored))
      std::memcpy(&stored, entry->blobs[0].data(), sizeof(stored));
    trails.generations[name] = stored;
  }
  return trails.generations[name];
}

void NamedBatch::disown() {
  rest();
  texts.clear();
  const std::span next = std::as_bytes(std::span(&++generation(), 1));
  store.put({detail::EntryKind::kRecord, {name_of_generation()}, {{next.begin(), next.end()}}, ""});
}

std::vector<StateInBatch> NamedBatch::read_states() {
  const Recurrence& recurrence = graph.recurrence;
  std::vector<StateInBatch> states(recurrence.sequences);
  if (states.empty()) return states;
  for (const Cell source : numbers_of<Cell>(*recurrence.sources)) {
    NamedCell named = recurrence.watches.front()->cache.names[source];
    for (const BufferWatch* watch : recurrence.watches) {
      if (watch->cache.names[source].name != named.name || source == recurrence.zeroed) named = {};
    }
    const std::size_t index = states_.size();
    states_.push_back(index < states.size() ? NamedCell{} : named);
    if (index >= states.size()) {
      moves_states_ = moves_states_ || source != recurrence.first + static_cast<Cell>(index);
      continue;
    }
    std::vector<int>& rows = states[index].rows;
    rows.resize(graph.tokens / states.size());
    std::iota(rows.begin(), rows.end(), static_cast<int>(index * rows.size()));
    if (source != recurrence.zeroed) states[index].before = named;
  }
  return states;
}

/// Each device has the names of its own layers.
bool NamedBatch::is_named_alike(const Line& line) const {
  return std::all_of(graph.groups.begin(), graph.groups.end(), [&](const CellGroup& group) {
    const std::vector<Cell>& cells = line.cells[group.cache];
    const std::size_t held = cells.size() - line.rows.size();
    return held == 0 ||
           group.watch->cache.names[cells[held - 1]].name == line.name_before(line.depth);
  });
}

void NamedBatch::add_text(Line line, std::span<const std::uint8_t> picked) {
  const auto is_picked = [&](int row) { return picked[row] != 0; };
  Text& text = texts.emplace_back(Text{std::move(line)});
  const std::vector<int>& rows = text.line.rows;
  text.trail = trails.of(text.line);
  text.first_output =
      text.line.depth + (std::find_if(rows.begin(), rows.end(), is_picked) - rows.begin());
  text.all_outputs = std::all_of(rows.begin(), rows.end(), is_picked);
  text.found = text.line.depth;
}

void NamedBatch::forget_written() {
  for (const CellGroup& group : graph.groups) {
    for (const std::int64_t cell : numbers_of<std::int64_t>(*group.cells))
      group.watch->cache.names.forget(static_cast<Cell>(cell));
  }
  for (BufferWatch* watch : graph.recurrence.watches) {
    for (Cell i = 0; i < std::ssize(states_); ++i)
      watch->cache.names.forget(graph.recurrence.first + i);
    if (graph.recurrence.zeroed >= 0) watch->cache.names.forget(graph.recurrence.zeroed);
  }
}

void NamedBatch::commit() {
  committed_ = true;
  for (const Text& text : texts) {
    const Line& line = text.line;
    for (const CellGroup& group : graph.groups) {
      const std::span<const Cell> cells = line.cells_of(group.cache, line.depth, line.end());
      for (std::int64_t i = 0; i < std::ssize(cells); ++i)
        group.watch->cache.names.set(cells[i], line.named(line.depth + i));
    }
    if (line.state >= 0) states_[line.state] = line.named(line.end() - 1);
    Trails::note_end(*text.trail, line);
  }
  for (BufferWatch* watch : graph.recurrence.watches) {
    for (Cell i = 0; i < std::ssize(states_); ++i)
      watch->cache.names.set(graph.recurrence.first + i, states_[i]);
  }
}

Name NamedBatch::name_of_state(const Line& line) {
  return detail::digest_of(detail::digest_of_text("state"), line.names.back());
}

/// Only those of a whole batch's last token are stored, which some hosts ask for with every batch.
std::optional<Name> NamedBatch::name_of_outputs() const {
  if (!identity.of_outputs || texts.size() != 1) return std::nullopt;
  const Line& line = texts.front().line;
  if (std::ssize(line.rows) != graph.tokens || texts.front().first_output != line.end() - 1)
    return std::nullopt;
  return detail::digest_of(*identity.of_outputs, line.names.back());
}

/// It is used whenever the last whole step before it is.
detail::Place NamedBatch::place_of_ending(const Line& line) const {
  if (graph.groups.empty()) return {line.names.back(), line.before};
  const std::int64_t start = start_of_step(line.end());
  return {start >= line.reach() ? line.name_before(start) : Name{}};
}

}  // namespace tightkv::llama
