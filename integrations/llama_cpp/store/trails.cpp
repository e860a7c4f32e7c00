#include "store/trails.h"

#include <algorithm>

#include "formats/page.h"

namespace tightkv::llama {
namespace {

constexpr std::int64_t kEndOfFirstStep = 4 + detail::kPageTokens;

/// llama.cpp's most sequences.
constexpr std::size_t kMostTrails = 256;

/// A draft may be taken back whole. Whatever goes back further is another text.
constexpr std::size_t kLongestDraft = 96;

}  // namespace

std::int64_t start_of_step(std::int64_t depth) {
  return depth < kEndOfFirstStep ? 0 : end_of_step(depth) - detail::kPageTokens;
}

std::int64_t end_of_step(std::int64_t depth) {
  return kEndOfFirstStep + detail::round_up(std::max<std::int64_t>(depth + 1 - kEndOfFirstStep, 0),
                                            detail::kPageTokens);
}

std::shared_ptr<Trail> Trails::of(const Line& line) {
  const Name& parent = line.name_before(line.depth);
  const auto found = std::find_if(trails_.begin(), trails_.end(), [&](const auto& trail) {
    return std::find(trail->latest.begin(), trail->latest.end(), parent) != trail->latest.end();
  });
  if (found == trails_.end()) {
    if (trails_.size() == kMostTrails) trails_.pop_back();
    Trail& fresh = *trails_.emplace_front(std::make_shared<Trail>());
    fresh.stored = fresh.kept = line.depth;
  } else {
    trails_.splice(trails_.begin(), trails_, found);
  }
  Trail& trail = *trails_.front();
  trail.checked = trail.checked && trail.latest.back() == parent;
  trail.latest.clear();  // No other line of this batch gets it.
  trail.stored = start_of_step(std::min(trail.stored, line.depth));
  trail.kept = std::min(trail.kept, line.depth);
  return trails_.front();
}

void Trails::note_end(Trail& trail, const Line& line) {
  const std::size_t count = line.rows.size() <= kLongestDraft ? line.rows.size() : 1;
  trail.latest.assign(line.names.end() - static_cast<std::ptrdiff_t>(count), line.names.end());
}

}  // namespace tightkv::llama
