#include "storage/prefix/splice.h"

#include "lanes/filing.h"
#include "lanes/pack.h"
#include "lanes/read.h"
#include "lanes/seal.h"
#include "lanes/tally_block.h"
#include "paging/transaction.h"

namespace tightkv::detail {
namespace {

bool sealable(const LayerConfig& config, const Page& page) {
  return config.format.seals() && !page.sealed() && page.first >= config.sinks;
}

void cut_lane(const LayerRef& ref, const Lane& from, const Stretch& stretch, Lane& to) {
  const Page* pages = from.pages.data();
  to.pages.assign(pages + page_reaching(from, stretch.begin),
                  pages + pages_before(from, stretch.end));
  std::vector<std::uint8_t> keep;
  for (const std::int32_t position : positions_of(ref.config, to)) {
    keep.push_back(position >= stretch.begin && position < stretch.end ? 1 : 0);
  }
  to.held = std::ssize(keep);
  Packing(ref, to, keep).install();
}

/// `origin` has seen the queries that guide the rounding.
void seal_lane(const LayerRef& ref, const Lane& origin, Lane& lane) {
  for (Page& page : lane.pages) {
    if (sealable(ref.config, page)) seal_page_like(ref, origin, page);
  }
}

/// `origin` has lost no token, so a position is an index into its tally.
void cut_tally(Pool& pool, const Lane& origin, const Stretch& stretch, Lane& lane) {
  if (origin.tallied < stretch.end) return;
  std::vector<float> tally(lane.held);
  for (std::int64_t i = 0; i < lane.held; ++i) tally[i] = tally_entry(origin, stretch.begin + i);
  store_tally(pool, lane, tally);
}

bool holds_stretch(const LayerConfig& config, const Lane& lane, const Part& part) {
  for (int which = 0; which < kAttachmentCount; ++which) {
    if (which != kTally && lane.attachments[which] != nullptr) return false;
  }
  const Stretch stretch = stretch_of(part, config);
  if (stretch.empty()) return lane.pages.empty();
  const auto open = [&](const Page& page) { return sealable(config, page); };
  return lane.held == stretch.end - stretch.begin && lane.pages.front().first == stretch.begin &&
         lane.pages.back().last == stretch.end - 1 &&
         (part.kind == Part::kRecent || std::none_of(lane.pages.begin(), lane.pages.end(), open));
}

/// A step's sealed part, and the same tokens while exact if the plan has them.
struct Choice {
  Part part;
  const Contents* sealed;
  const Contents* recent;
};

/// Newest first, in any one lane: the windows' parts, then those with the sinks.
std::vector<Choice> choices_of(const HitPlan& plan, const LoadedParts& loaded) {
  std::vector<Choice> choices;
  for (const Part& part : plan.parts) {
    if (part.kind != Part::kSealed) continue;
    const Part recent = part.as(Part::kRecent);
    const bool planned = std::binary_search(plan.parts.begin(), plan.parts.end(), recent);
    choices.push_back(
        {part, &loaded.at(part)->contents(), planned ? &loaded.at(recent)->contents() : nullptr});
  }
  std::sort(choices.begin(), choices.end(), [](const Choice& a, const Choice& b) {
    return std::tie(a.part.window, a.part.end) > std::tie(b.part.window, b.part.end);
  });
  return choices;
}

void join_lane(std::span<const Choice> choices, std::size_t layer, std::size_t head, Lane& lane) {
  bool all_open = true;  // No open page but those of the sinks may come before a sealed one.
  for (const Choice& choice : choices) {
    const Contents& source = all_open && choice.recent != nullptr ? *choice.recent : *choice.sealed;
    const Lane& piece = source.layers[layer].lanes[head];
    lane.pages.insert(lane.pages.end(), piece.pages.rbegin(), piece.pages.rend());
    lane.held += piece.held;
    for (const Page& page : piece.pages) all_open = all_open && !page.sealed();
  }
  std::reverse(lane.pages.begin(), lane.pages.end());
}

}  // namespace

PendingContents cut_part(const SequenceState& sequence, const Part& part, bool with_scores) {
  CacheState& cache = *sequence.cache;
  PendingContents pending(cache);
  if (part.kind == Part::kWhole) {
    pending.layers = sequence.layers;
    pending.protected_positions = sequence.protected_positions;
    return pending;
  }
  for (std::size_t i = 0; i < pending.layers.size(); ++i) {
    const LayerRef ref{cache.runtime, cache.layers[i], pending.layers[i]};
    ref.layer.length = part.end;
    ref.layer.scored = false;
    const Stretch stretch = stretch_of(part, ref.config);
    for (int head = 0; head < ref.config.heads && !stretch.empty(); ++head) {
      const Lane& origin = sequence.layers[i].lanes[head];
      cut_lane(ref, origin, stretch, ref.layer.lanes[head]);
      if (part.kind != Part::kSealed) continue;
      seal_lane(ref, origin, ref.layer.lanes[head]);
      if (with_scores && cache.policy.has_default_tally() && ref.config.window == 0)
        cut_tally(cache.runtime.pool, origin, stretch, ref.layer.lanes[head]);
    }
  }
  return pending;
}

bool holds_part(const CacheState& cache, const Contents& contents, const Part& part) {
  for (std::size_t i = 0; i < contents.layers.size(); ++i) {
    if (contents.layers[i].length != part.end) return false;
    if (part.kind != Part::kWhole && contents.layers[i].edited) return false;
    for (const Lane& lane : contents.layers[i].lanes) {
      if (part.kind != Part::kWhole && !holds_stretch(cache.layers[i], lane, part)) return false;
    }
  }
  return true;
}

void file_parts(const std::shared_ptr<CacheState>& cache, std::span<const Part> parts,
                LoadedParts& loaded) {
  std::vector<std::shared_ptr<const OwnedContents>*> steps;
  for (const Part& part : parts) {
    const auto found = loaded.find(part);
    if (found != loaded.end() && part.kind == Part::kSealed) steps.push_back(&found->second);
  }
  // They are filed as one, so that a lane's pages lie together.
  PendingContents joined(*cache);
  for (const LayerConfig& config : cache->layers) {
    for (int head = 0; head < config.heads; ++head) {
      Lane& lane = joined.layers[config.index].lanes[head];
      for (const auto* step : steps) {
        const std::vector<Page>& pages = (*step)->contents().layers[config.index].lanes[head].pages;
        lane.pages.insert(lane.pages.end(), pages.begin(), pages.end());
      }
      file_all_pages(cache->runtime, config, lane);
    }
  }
  const OwnedContents stubs(cache, std::move(joined));
  std::vector<Layer> left = stubs.contents().layers;
  for (; !steps.empty(); steps.pop_back()) {
    PendingContents filed(*cache);
    filed.layers = (*steps.back())->contents().layers;
    for (const LayerConfig& config : cache->layers) {
      for (int head = 0; head < config.heads; ++head) {
        std::vector<Page>& from = left[config.index].lanes[head].pages;
        std::vector<Page>& to = filed.layers[config.index].lanes[head].pages;
        std::copy(from.end() - std::ssize(to), from.end(), to.begin());
        from.resize(from.size() - to.size());
      }
    }
    *steps.back() = std::make_shared<const OwnedContents>(cache, std::move(filed));
  }
}

Contents join_parts(const CacheState& cache, const HitPlan& plan, const LoadedParts& loaded) {
  const std::vector<Choice> choices = choices_of(plan, loaded);
  Contents joined{cache.empty_layers(), {}};
  for (std::size_t i = 0; i < joined.layers.size(); ++i) {
    const LayerConfig& config = cache.layers[i];
    Layer& layer = joined.layers[i];
    layer.length = plan.length;
    for (const Choice& choice : choices) {
      if (choice.part.window != config.window) continue;
      layer.horizon = choice.part.from > config.sinks ? choice.part.from : 0;
    }
    for (int head = 0; head < config.heads; ++head) join_lane(choices, i, head, layer.lanes[head]);
  }
  return joined;
}

void join_scores(SequenceState& sequence, const HitPlan& plan, const LoadedParts& loaded) try {
  Pool& pool = sequence.cache->runtime.pool;
  std::vector<Choice> steps = choices_of(plan, loaded);
  std::erase_if(steps, [](const Choice& choice) { return choice.part.window != 0; });
  Transaction transaction(pool);
  for (const LayerConfig& config : sequence.cache->layers) {
    for (int head = 0; head < config.heads && config.window == 0; ++head) {
      const auto piece_of = [&](const Choice& step) -> const Lane& {
        return step.sealed->layers[config.index].lanes[head];
      };
      if (std::none_of(steps.begin(), steps.end(),
                       [&](const Choice& step) { return piece_of(step).tallied != 0; }))
        continue;
      Lane& lane = sequence.layers[config.index].lanes[head];
      transaction.edit(lane, lane.pages.size());
      std::vector<float> tally(lane.held);
      for (const Choice& step : steps) {
        for (std::int64_t i = 0; i < piece_of(step).held; ++i)
          tally[step.part.from + i] = tally_entry(piece_of(step), i);
      }
      store_tally(pool, lane, tally);
    }
  }
  transaction.commit();
} catch (const CacheFull&) {
  // The tokens are right without them.
}

}  // namespace tightkv::detail
