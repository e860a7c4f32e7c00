#include "paging/transaction.h"

#include <span>
#include <utility>
#include <vector>

#include "common/errors.h"
#include "tightkv/errors.h"

namespace tightkv::detail {
namespace {

struct LaneUndo {
  Lane* lane = nullptr;
  LaneHeader header;
  std::size_t first_page = 0;
  std::vector<Page> pages;  // As they were, from `first_page` on.
};

}  // namespace

/// Lives on between a thread's transactions, so that they allocate nothing.
struct Transaction::Log {
  std::vector<std::pair<Layer*, LayerHeader>> layers;
  std::vector<LaneUndo> lane_storage;
  std::size_t lane_count = 0;

  std::span<LaneUndo> lanes() { return {lane_storage.data(), lane_count}; }

  template <class Visit>
  void for_each_old_block(const Visit& visit) {
    for (const LaneUndo& undo : lanes()) for_each_block(undo.header, undo.pages, 0, visit);
  }

  template <class Visit>
  void for_each_new_block(const Visit& visit) {
    for (const LaneUndo& undo : lanes()) {
      for_each_block(*undo.lane, undo.lane->pages, undo.first_page, visit);
    }
  }

  void clear() {
    for (const LaneUndo& undo : lanes()) undo.lane->undo_index = Lane::kNotEdited;
    lane_count = 0;
    layers.clear();
  }
};

Transaction::Transaction(Pool& pool) : pool_(pool) {
  thread_local Log log;
  log_ = &log;
}

Transaction::~Transaction() {
  const std::byte* previous = nullptr;  // The entries of a new block are neighbours.
  log_->for_each_new_block([&](std::byte* data) {
    if (std::exchange(previous, data) != data) pool_.retire(data);
  });
  for (const LaneUndo& undo : log_->lanes()) {
    std::vector<Page>& pages = undo.lane->pages;
    pages.resize(undo.first_page);
    pages.insert(pages.end(), undo.pages.begin(), undo.pages.end());
    static_cast<LaneHeader&>(*undo.lane) = undo.header;
  }
  for (auto& edits = log_->layers; !edits.empty(); edits.pop_back()) {
    static_cast<LayerHeader&>(*edits.back().first) = edits.back().second;
  }
  log_->clear();
}

void Transaction::edit(Layer& layer) { log_->layers.emplace_back(&layer, layer); }

void Transaction::edit(Lane& lane, std::size_t first_page) {
  if (lane.undo_index == Lane::kNotEdited) {
    if (log_->lane_count == log_->lane_storage.size()) log_->lane_storage.emplace_back();
    LaneUndo& undo = log_->lane_storage[log_->lane_count];
    undo.lane = &lane;
    undo.header = lane;
    undo.first_page = lane.pages.size();
    undo.pages.clear();
    lane.undo_index = log_->lane_count++;
  }
  LaneUndo& undo = log_->lane_storage[lane.undo_index];
  if (first_page >= undo.first_page) return;
  const Page* pages = lane.pages.data();
  undo.pages.insert(undo.pages.begin(), pages + first_page, pages + undo.first_page);
  undo.first_page = first_page;
}

void Transaction::check_room(Pool::Ledger& ledger) {
  const auto limit = pool_.max_bytes();
  if (!limit) return;
  // Lanes of one call may share blocks, so the way to learn the total is to try the change.
  const auto add = [&](std::byte* data) { ledger.add_owner(data); };
  const auto remove = [&](std::byte* data) { ledger.remove_owner(data); };
  log_->for_each_new_block(add);
  log_->for_each_old_block(remove);
  const std::size_t needed = ledger.bytes();
  log_->for_each_old_block(add);
  log_->for_each_new_block(remove);
  if (needed > *limit) {
    throw CacheFull(message("this call would take the cache from ", ledger.bytes(), " to ", needed,
                            " bytes, but max_bytes is ", *limit,
                            "; close or evict a sequence, or raise max_bytes"));
  }
}

void Transaction::commit() {
  Pool::Ledger ledger(pool_);
  check_room(ledger);
  log_->for_each_new_block([&](std::byte* data) { ledger.add_owner(data); });
  log_->for_each_old_block([&](std::byte* data) { ledger.release(data); });
  log_->clear();
}

}  // namespace tightkv::detail
