#include "store/recall.h"

#include <algorithm>
#include <cstring>

#include "plugin/messages.h"

namespace tightkv::llama {
namespace {

/// So many of a hit's first tokens are computed, and half of them must be like the stored ones. A
/// token may differ through no fault, when rounding sends it to another expert.
constexpr std::int64_t kCheckedTokens = 4;

/// What other batches, kernels and devices may change, as a share of a row's length. With weights
/// of 8 bits, dense models reach 0.04.
constexpr double kNoise = 0.15;

/// Both sides may be rounded, and so may the tokens before them.
constexpr double kRoundingsAllowed = 1.5;

/// The depth up to which a text's tokens need not be computed.
std::int64_t known_of(const Text& text) { return std::min(text.found, text.first_output); }

/// The tokens just before a question matter most to its answer, and a miss has them exact. So a
/// hit that ends on pages with more than this rounding has its last few computed again.
constexpr double kCoarseRounding = 0.05;
constexpr std::int64_t kTokensMadeExact = 64;

std::int64_t taken_of(const Text& text, const CacheContents& contents) {
  const std::int64_t known = known_of(text);
  const bool ends_rounded = known < text.line.end() && !text.steps.empty() &&
                            text.steps.back().match.kind == detail::EntryKind::kSealed &&
                            contents.recent() > 0 && contents.rounding() > kCoarseRounding;
  return ends_rounded ? std::max(known - kTokensMadeExact, text.line.depth) : known;
}

bool needs_check(const Text& text) { return !text.trail->checked && text.found > text.line.depth; }

std::int64_t tokens_to_check(const Text& text) {
  return std::min(kCheckedTokens, text.found - text.line.depth);
}

/// Puts a graph's inputs back as they were.
class InputKeeper {
 public:
  InputKeeper(const ggml::Host& host, const Anatomy& graph) {
    for (ggml::Tensor* input : graph.inputs) {
      const auto* bytes = static_cast<const std::byte*>(input->data);
      kept_.emplace_back(input->data, detail::Bytes(bytes, bytes + host.nbytes(input)));
    }
  }

  ~InputKeeper() {
    for (const auto& [place, bytes] : kept_) std::memcpy(place, bytes.data(), bytes.size());
  }

  InputKeeper(const InputKeeper&) = delete;
  InputKeeper& operator=(const InputKeeper&) = delete;

 private:
  std::vector<std::pair<void*, detail::Bytes>> kept_;
};

}  // namespace

void Recall::look_up(Text& text) {
  const Line& line = text.line;
  if (text.first_output == line.depth) return;
  for (std::int64_t start = start_of_step(line.depth);
       !batch_.graph.groups.empty() && start >= line.reach() && start < line.end();) {
    const std::int64_t stop = std::min(end_of_step(start), line.end());
    FoundStep step{start, batch_.store.find_step(line.name_before(start),
                                                 line.names_of(start, stop), text.found - start)};
    if (step.stop() <= text.found) break;
    text.found = step.stop();
    text.steps.push_back(std::move(step));
    if (text.found != stop) break;
    start = stop;
  }
  // So few tokens are not worth a check, nor do they prove much.
  if (!text.trail->checked && text.found < std::min(line.depth + kCheckedTokens, line.end())) {
    text.found = line.depth;
    text.steps.clear();
  }
  if (line.state < 0 || (text.found != line.end() && !batch_.graph.groups.empty())) return;
  text.state =
      batch_.store.find_record(NamedBatch::name_of_state(line), batch_.place_of_ending(line));
  if (text.state.entry) text.found = line.end();
}

bool Recall::can_slice() {
  if (plan_ || !compute_some_ || !batch_.graph.recurrence.tensors.empty()) return plan_.has_value();
  try {
    plan_.emplace(batch_.host, batch_.graph, true);
  } catch (const Unservable& cause) {
    compute_some_ = nullptr;
    report_once(std::string("taking only whole batches of this kind from the store, because ") +
                cause.what());
  }
  return plan_.has_value();
}

bool Recall::prepare() try {
  for (Text& text : batch_.texts) look_up(text);
  if (std::none_of(batch_.texts.begin(), batch_.texts.end(),
                   [](const Text& text) { return known_of(text) > text.line.depth; }))
    return false;
  return skipped_ = prepare_whole() || (can_slice() && prepare_slices());
} catch (const UnfitEntry& unfit) {
  batch_.store.reject(unfit.match, unfit);
  for (Text& text : batch_.texts) text.found = text.line.depth;
  return false;
}

bool Recall::prepare_whole() {
  const Anatomy& graph = batch_.graph;
  std::int64_t rows = 0;
  for (const Text& text : batch_.texts) {
    if (text.found != text.line.end() || !text.trail->checked ||
        (text.line.state >= 0 && !text.state.entry))
      return false;
    rows += std::ssize(text.line.rows);
  }
  if (rows != graph.tokens || batch_.moves_states()) return false;
  if (!graph.outputs.empty()) {
    const std::optional<Name> name = batch_.name_of_outputs();
    if (!name || can_slice()) return false;
    outputs_ = batch_.store.find_record(*name, batch_.place_of_ending(batch_.texts.front().line));
    if (!outputs_.entry) return false;
    const auto fits = [&](std::span<const std::byte> blob, const ggml::Tensor* output) {
      return blob.size() == batch_.host.nbytes(output);
    };
    if (!std::equal(outputs_.entry->blobs.begin(), outputs_.entry->blobs.end(),
                    graph.outputs.begin(), graph.outputs.end(), fits))
      throw UnfitEntry("it has other outputs than its key says", outputs_);
  }
  const CacheContents contents(batch_.host, graph);
  for (const Text& text : batch_.texts) {
    if (text.state.entry) contents.check_state(text.state);
    if (!text.steps.empty()) contents.write(text.line, text.steps, text.found, true);
  }
  for (const Text& text : batch_.texts) {
    if (text.state.entry) contents.write_state(text.line, text.state);
  }
  reused_ = rows;
  return true;
}

bool Recall::check_by_slice() {
  std::vector<std::uint8_t> first_tokens(batch_.graph.tokens);
  for (const Text& text : batch_.texts) {
    for (std::int64_t i = 0; needs_check(text) && i < tokens_to_check(text); ++i)
      first_tokens[text.line.rows[i]] = 1;
  }
  if (std::count(first_tokens.begin(), first_tokens.end(), 1) == 0) return true;
  const InputKeeper inputs(batch_.host, batch_.graph);
  const SlicePlan plan(batch_.host, batch_.graph, false);
  return compute_some_(SlicedGraph(plan, first_tokens).graph(), first_tokens) == ggml::kSuccess &&
         check_new_hits();
}

bool Recall::prepare_slices() {
  std::int64_t saved = 0;
  std::vector<bool> continues;
  std::vector<std::int64_t> taken;
  for (const Text& text : batch_.texts) {
    if (needs_check(text) && text.line.sees_ahead) return false;
    taken.push_back(taken_of(text, CacheContents(batch_.host, batch_.graph)));
    saved += std::max<std::int64_t>(
        taken.back() - text.line.depth - (needs_check(text) ? kCheckedTokens : 0), 0);
    continues.push_back(text.trail->checked);
  }
  // A check of its own reads all the weights once more.
  if (saved <=
      (std::any_of(batch_.texts.begin(), batch_.texts.end(), needs_check) ? kCheckedTokens : 0))
    return false;
  if (!check_by_slice()) return false;
  const CacheContents contents(batch_.host, batch_.graph);
  if (contents.layout() != batch_.layout) return false;

  wanted_.assign(batch_.graph.tokens, 1);
  for (std::size_t i = 0; i < batch_.texts.size(); ++i) {
    const Text& text = batch_.texts[i];
    if (taken[i] == text.line.depth) continue;
    contents.write(text.line, text.steps, taken[i], continues[i]);
    for (std::int64_t row = 0; row < taken[i] - text.line.depth; ++row)
      wanted_[text.line.rows[row]] = 0;
  }
  if (std::count(wanted_.begin(), wanted_.end(), 1) != 0)
    rest_.emplace(*plan_, wanted_);  // NOLINT(*-optional-access)
  reused_ = saved;
  return true;
}

ggml::Status Recall::compute_the_rest() {
  return rest_ ? compute_some_(rest_->graph(), wanted_) : ggml::kSuccess;
}

bool Recall::passes_check(const Text& text) const {
  const CacheContents contents(batch_.host, batch_.graph);
  if (contents.layout() != batch_.layout)
    throw std::runtime_error("the cache has changed its form");
  if (text.steps.empty()) return contents.difference_of_state(text.line, text.state) <= kNoise;
  // The sinks are never rounded.
  const bool exact = text.line.depth == 0 && contents.recent();
  const double allowed = kNoise + (exact ? 0 : kRoundingsAllowed * contents.rounding());
  std::int64_t alike = 0;
  for (std::int64_t depth = text.line.depth; depth < text.line.depth + tokens_to_check(text);
       ++depth) {
    const FoundStep& step = text.steps[depth < text.steps.front().stop() ? 0 : 1];
    if (contents.difference(text.line, step, depth) <= allowed) ++alike;
  }
  return 2 * alike >= tokens_to_check(text);
}

bool Recall::check_new_hits() {
  for (Text& text : batch_.texts) {
    if (!needs_check(text)) continue;
    text.trail->checked = passes_check(text);
    if (text.trail->checked) continue;
    report(
        {"a stored prompt differs from what this model computes for it, so nothing that has been "
         "stored for the model will be used again"});
    batch_.disown();
    return false;
  }
  return true;
}

std::int64_t Recall::finish() {
  if (skipped_) {
    // Only now has ggml done with the memory that the outputs share with other results.
    for (std::size_t i = 0; outputs_.entry && i < batch_.graph.outputs.size(); ++i)
      batch_.host.backend_tensor_set(batch_.graph.outputs[i], outputs_.entry->blobs[i].data(), 0,
                                     outputs_.entry->blobs[i].size());
  } else {
    try {
      check_new_hits();
    } catch (const UnfitEntry& unfit) {
      batch_.store.reject(unfit.match, unfit);
    }
  }
  for (Text& text : batch_.texts)
    text.trail->checked = text.trail->checked && text.found == text.line.end();
  return skipped_ ? reused_ : 0;
}

}  // namespace tightkv::llama
