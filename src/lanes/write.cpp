#include "lanes/write.h"

#include <atomic>
#include <bit>
#include <cstring>

#include "lanes/filing.h"
#include "lanes/refill.h"

namespace tightkv::detail {
namespace {

constexpr std::int64_t kValuesWorthThreads = 1 << 16;

/// Tokens of one head that go to one page.
struct Placement {
  Page page;
  int head;
  int slot;
  std::int64_t token;
  int count;
};

bool same_layout(const Page& a, const Page& b) {
  return a.capacity == b.capacity && a.listed == b.listed && a.start == b.start &&
         a.shift == b.shift;
}

/// Gives the lane its own copy of its last page, in a new shape.
void reshape_tail(const LayerRef& ref, Page& tail, const Page& shape) {
  const LaneFormat& format = ref.config.format;
  const bool same = same_layout(shape, tail);
  NewPage copy(ref.runtime.pool, format, shape, !same);
  if (same) {
    std::memcpy(copy.page.data, tail.data, PageLayout(format, tail).bytes);
  } else {
    copy_tokens(PageView(format, tail), PageView(format, copy.page));
  }
  copy.replace(tail, ref.runtime.pool);
}

/// Whether the token at `position` can join the lane's last page.
bool tail_takes(const LayerConfig& config, const Lane& lane, std::int64_t position) {
  if (lane.pages.empty()) return false;
  const Page& tail = lane.pages.back();
  if (tail.sealed() || tail.stretch != 1) return false;
  if (position < config.sinks) return tail.count < kPageTokens;
  return tail.first >= config.sinks && tail.may_seal() &&
         tail.count < room_at(config, lane, lane.pages.size() - 1);
}

/// Claims slots for up to `tokens` tokens from `position` on, in the lane's last page or a new one.
Placement claim_slots(const LayerRef& ref, Lane& lane, std::int64_t position, std::int64_t tokens) {
  const std::int64_t sinks = ref.config.sinks;
  const bool extends = tail_takes(ref.config, lane, position);
  // A text's first tokens stay floats wherever splicing puts them.
  const bool starts_text = position < sinks && !ref.layer.edited;
  Page shape = extends ? lane.pages.back()
                       : Page{.first = static_cast<std::int32_t>(position),
                              .turn = newest_turn(lane),
                              .precision = starts_text ? Precision::kFloats : Precision::kFormat};
  shape.start = 0;
  shape.shift = 0;
  const int slot = shape.count;
  int room = room_at(ref.config, lane, lane.pages.size() - (extends ? 1 : 0)) - slot;
  if (position < sinks) room = static_cast<int>(std::min<std::int64_t>(room, sinks - position));
  const auto count = static_cast<int>(std::min<std::int64_t>(room, tokens));
  shape.capacity = round_up(slot + room, kCapacityStep);

  if (extends) {
    Page& tail = lane.pages.back();
    shape.listed = tail.listed || tail.gaps != 0 || tail.last != position - 1;
    shape.gaps = 0;
    if (!same_layout(shape, tail) || ref.runtime.pool.shared(tail.data)) {
      reshape_tail(ref, tail, shape);
    }
  } else {
    // Zeros, because kernels multiply unused slots before masking them, and denormals are slow.
    NewPage fresh(ref.runtime.pool, ref.config.format, shape, count < shape.capacity);
    lane.pages.push_back(fresh.page);
    fresh.hand_over();
  }

  Page& page = lane.pages.back();
  if (page.listed) {
    const PageView view(ref.config.format, page);
    for (int i = 0; i < count; ++i) {
      view.positions[slot + i] = static_cast<std::int32_t>(position + i);
    }
  }
  page.count += count;
  page.last = static_cast<std::int32_t>(position + count - 1);
  lane.held += count;
  return {page, 0, slot, 0, count};
}

/// Kernels::store_tokens for keys, which are first turned so that the page's turn restores them.
Magnitude store_keys(const LayerRef& ref, const Tensor& keys, int head, const PageView& page,
                     int slot) {
  const Kernels& kernels = ref.runtime.kernels;
  if (page.turn == 0) return kernels.store_tokens(keys, head, Side::kKeys, page, slot);
  const auto count = static_cast<int>(keys.shape[0]);
  const int width = page.keys.width;
  Scratch scratch;
  const std::span<float> rows = scratch.span<float>(static_cast<std::size_t>(count) * width);
  Magnitude largest = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    largest =
        std::max(largest, kernels.load_row(row_of(keys, i, head), keys.dtype, keys.strides[2],
                                           static_cast<int>(keys.shape[2]), &rows[i * width]));
  }
  store_turned_keys(ref, -std::int64_t{page.turn}, 1, rows, page, slot);
  return largest;
}

}  // namespace

void store_turned_keys(const LayerRef& ref, std::int64_t by, float stretch, std::span<float> rows,
                       const PageView& page, int slot) {
  const int width = page.keys.width;
  const auto count = static_cast<int>(rows.size() / width);
  if (by != 0 || stretch != 1)
    ref.runtime.kernels.turn_and_stretch(*ref.config.rope, by, stretch, rows.data(), count, width);
  // A turn can lengthen one channel of a pair past the end of the type's range.
  const auto limit = std::bit_cast<float>(overflow_of(page.dtype) - 1);
  for (float& value : rows) value = std::clamp(value, -limit, limit);
  ref.runtime.kernels.store_tokens(
      Tensor::contiguous(rows.data(), DType::kFloat32, count, 1, width), 0, Side::kKeys, page,
      slot);
}

bool write_tokens(Transaction& transaction, const LayerRef& ref, const Tensor& k, const Tensor& v) {
  const LaneFormat& format = ref.config.format;
  const std::int64_t tokens = k.shape[0];
  Scratch scratch;
  // Beside full pages: the page in use, the last of the sinks, one that fills a cut, and the last.
  auto* placements = scratch.take<Placement>((tokens / kPageTokens + 4) * ref.config.heads);
  std::size_t count = 0;
  for (int head = 0; head < ref.config.heads; ++head) {
    Lane& lane = ref.layer.lanes[head];
    bring_back_tail(transaction, ref, lane);
    transaction.edit(lane, lane.pages.size() - (lane.pages.empty() ? 0 : 1));
    for (std::int64_t token = 0; token < tokens;) {
      Placement& placement = placements[count++];
      placement = claim_slots(ref, lane, ref.layer.length + token, tokens - token);
      placement.head = head;
      placement.token = token;
      token += placement.count;
    }
  }
  transaction.edit(ref.layer);
  ref.layer.length += tokens;

  std::atomic<bool> valid = true;
  const std::int64_t values = tokens * ref.config.heads * (format.keys.dim + format.values.dim);
  ref.runtime.executor.run_if(values >= kValuesWorthThreads, count, [&](std::size_t i) {
    const Placement& at = placements[i];
    const PageView page(format, at.page);
    const Magnitude keys = store_keys(ref, slice_of(k, at.token, at.count), at.head, page, at.slot);
    const Magnitude rest = ref.runtime.kernels.store_tokens(slice_of(v, at.token, at.count),
                                                            at.head, Side::kValues, page, at.slot);
    if (std::max(keys, rest) >= overflow_of(format.dtype)) valid = false;
  });
  return valid;
}

}  // namespace tightkv::detail
