#include "store/record.h"

#include <algorithm>

namespace tightkv::llama {
namespace {

using detail::EntryKind;
using detail::ExcerptForm;

/// Fewer are not worth a file. While a text is generated, its tail is taken at such intervals.
constexpr std::int64_t kFewestTokens = 16;

constexpr std::int64_t kLongPrompt = 256;

class Recorder {
 public:
  Recorder(NamedBatch& batch, const std::function<void()>& wait)
      : batch_(batch), contents_(batch.host, batch.graph), wait_(wait) {}

  [[nodiscard]] bool layout_holds() const { return contents_.layout() == batch_.layout; }

  void add_steps(Text& text) {
    const Line& line = text.line;
    Trail& trail = *text.trail;
    for (const FoundStep& step : text.steps) batch_.store.adopt(trail.tail, step.start, step.match);
    if (text.found > line.depth) {
      trail.stored = std::max(trail.stored, start_of_step(text.found));
      trail.kept = text.found;
    }
    if (!text.all_outputs) trail.read += line.end() - text.found;
    for (; end_of_step(trail.stored) <= line.end(); trail.stored = end_of_step(trail.stored)) {
      if (auto entry = step_of(line, trail.stored, ExcerptForm::kSealed))
        batch_.store.put(std::move(*entry), place_of(line, trail.stored));
    }
    const bool may_rest = text.first_output < line.end() && line.end() >= kFewestTokens;
    if (may_rest && line.end() - trail.kept >= (text.all_outputs ? kFewestTokens : 1))
      add_tail(line, trail);
  }

  void add_state(const Text& text) {
    if (text.state.entry || text.all_outputs || std::ssize(text.line.rows) < kFewestTokens) return;
    wait_();
    put_ending(text.line, NamedBatch::name_of_state(text.line), contents_.read_state(text.line));
  }

  void add_outputs(const Name& name) {
    wait_();
    Blobs blobs;
    for (const ggml::Tensor* output : batch_.graph.outputs) {
      detail::Bytes& bytes = blobs.emplace_back(batch_.host.nbytes(output));
      batch_.host.backend_tensor_get(output, bytes.data(), 0, bytes.size());
    }
    put_ending(batch_.texts.front().line, name, std::move(blobs));
  }

 private:
  static std::int64_t stop_of(const Line& line, std::int64_t start) {
    return std::min(end_of_step(start), line.end());
  }

  static detail::Place place_of(const Line& line, std::int64_t start) {
    return {line.name_before(stop_of(line, start)), line.name_before(start)};
  }

  [[nodiscard]] std::string about() const {
    const std::vector<ModelFile>& files = batch_.identity.files;
    return (files.empty() ? "llama.cpp" : files.front().path.filename().string()) + ", " +
           contents_.format();
  }

  std::optional<detail::NewEntry> step_of(const Line& line, std::int64_t start, ExcerptForm form) {
    if (start < line.reach()) return std::nullopt;  // A window has passed it.
    wait_();
    std::optional<Blobs> blobs = contents_.read(line, start, stop_of(line, start), form);
    if (!blobs) return std::nullopt;
    const std::span<const Name> names = line.names_of(start, stop_of(line, start));
    return detail::NewEntry{form == ExcerptForm::kSealed ? EntryKind::kSealed : EntryKind::kRecent,
                            {names.begin(), names.end()},
                            std::move(*blobs),
                            about()};
  }

  /// The last step so far and, where pages are rounded, those that are still exact.
  void add_tail(const Line& line, Trail& trail) {
    const std::optional<std::int64_t> recent = contents_.recent();
    ExcerptForm form = recent ? ExcerptForm::kWithStatistics : ExcerptForm::kSealed;
    for (std::int64_t start = start_of_step(std::max(trail.kept, line.end() - recent.value_or(0)));
         start < line.end(); start = end_of_step(start)) {
      std::optional<detail::NewEntry> entry = step_of(line, start, form);
      if (!entry) continue;
      entry->lasting = !recent || trail.read >= kLongPrompt;
      batch_.store.put_in_tail(trail.tail, start, std::move(*entry), place_of(line, start));
      if (recent) form = ExcerptForm::kAsHeld;
    }
    trail.kept = line.end();
  }

  void put_ending(const Line& line, const Name& name, Blobs blobs) {
    batch_.store.put({EntryKind::kRecord, {name}, std::move(blobs), about()},
                     batch_.place_of_ending(line));
  }

  NamedBatch& batch_;
  const CacheContents contents_;
  const std::function<void()>& wait_;
};

}  // namespace

void record_ends_of_prompts(NamedBatch& batch) {
  for (Text& text : batch.texts) {
    if (text.all_outputs && std::exchange(text.trail->read, 0) >= kLongPrompt)
      batch.store.write_soon(text.trail->tail);
  }
}

void record(NamedBatch& batch, const std::function<void()>& wait,
            const std::function<bool()>& needs_outputs) {
  Recorder recorder(batch, wait);
  if (!recorder.layout_holds()) return;
  for (Text& text : batch.texts) {
    if (!batch.graph.groups.empty()) recorder.add_steps(text);
    if (text.line.state >= 0) recorder.add_state(text);
  }
  const std::optional<Name> outputs = batch.name_of_outputs();
  if (outputs && batch.graph.tokens >= kFewestTokens && needs_outputs())
    recorder.add_outputs(*outputs);
}

}  // namespace tightkv::llama
