#include "eviction/undo.h"

#include <bit>
#include <cstring>
#include <limits>

#include "lanes/cut.h"
#include "lanes/tally_block.h"

namespace tightkv::detail {
namespace {

/// An entry of kTallyChanges, oldest first.
struct Change {
  std::int32_t start;  // Of the call.
  std::int32_t index;
  float before;
};

/// Beside the last call's. A step changes about ten of far_echo's scores, and all of h2o's.
constexpr std::size_t kMostEarlierChanges = 1024;

/// The start of kLastCall. Then come the queries, dtype [tokens][group][head_dim], unless the call
/// had only one token.
struct LastCall {
  std::int32_t start;
  std::int32_t tokens;
  std::int32_t group;
  float scale;
  float softcap;

  [[nodiscard]] std::size_t token_bytes(const LaneFormat& format) const {
    return tokens == 1 ? 0 : std::size_t{1} * group * format.queries().dim * size_of(format.dtype);
  }

  [[nodiscard]] std::size_t bytes(const LaneFormat& format) const {
    return sizeof(LastCall) + tokens * token_bytes(format);
  }
};

std::span<const Change> changes_of(const Lane& lane) {
  std::byte* block = lane.attachments[kTallyChanges];
  return {lane.attachment<Change>(kTallyChanges),
          block == nullptr ? 0 : Pool::size_of(block) / sizeof(Change)};
}

void set_changes(Pool& pool, Lane& lane, std::span<const Change> older,
                 std::span<const Change> newer = {}) {
  if (older.empty() && newer.empty()) return lane.attach(pool, kTallyChanges, nullptr);
  Pool::NewBlock block = pool.allocate(older.size_bytes() + newer.size_bytes());
  std::copy(newer.begin(), newer.end(),
            std::copy(older.begin(), older.end(), reinterpret_cast<Change*>(block.get())));
  lane.attach(pool, kTallyChanges, std::move(block));
}

/// Lists a block that an earlier call made a second time.
void share_block(Pool& pool, Lane& lane, Attachment from, Attachment to) {
  pool.retire(lane.attachments[to]);
  lane.attachments[to] = lane.attachments[from];
}

Pool::NewBlock last_call_block(const LayerRef& ref, const Queries& queries, int head) {
  const LaneFormat& format = ref.config.format;
  const Kernels& kernels = ref.runtime.kernels;
  const LastCall call{static_cast<std::int32_t>(ref.layer.length - queries.tokens()),
                      static_cast<std::int32_t>(queries.tokens()), queries.group, queries.scale,
                      queries.softcap};
  Pool::NewBlock block = ref.runtime.pool.allocate(call.bytes(format));
  std::memcpy(block.get(), &call, sizeof call);
  const auto limit = std::bit_cast<float>(overflow_of(format.dtype) - 1);
  Scratch scratch;
  const std::span<float> row = scratch.span<float>(format.queries().width);
  std::byte* to = block.get() + sizeof call;
  for (std::int64_t i = 0; call.tokens > 1 && i < queries.rows(); ++i) {
    queries.load(kernels, head, i, row.data());
    for (float& value : row) value = std::clamp(value, -limit, limit);
    kernels.store_row(row.data(), format.queries().dim, to, format.dtype, 1);
    to += format.queries().dim * size_of(format.dtype);
  }
  return block;
}

/// Undoes the calls that began at `length` or later.
void restore_tally(Pool& pool, Lane& lane, std::int64_t length) {
  std::span<const Change> changes = changes_of(lane);
  if (changes.empty() || changes.back().start < length) return;
  Scratch scratch;
  const std::span<float> tally = load_tally(lane, lane.tallied, scratch);
  for (; !changes.empty() && changes.back().start >= length;
       changes = changes.first(changes.size() - 1)) {
    const Change& change = changes.back();
    if (change.index >= 0 && change.index < lane.tallied) tally[change.index] = change.before;
  }
  store_tally(pool, lane, tally);
  set_changes(pool, lane, changes);
}

/// None unless every lane has kept the same one.
std::optional<LastCall> last_call_of(const Layer& layer) {
  const auto* first = layer.lanes.front().attachment<LastCall>(kLastCall);
  for (const Lane& lane : layer.lanes) {
    const auto* call = lane.attachment<LastCall>(kLastCall);
    if (call == nullptr || call->start != first->start || call->tokens != first->tokens ||
        call->group != first->group || lane.held < layer.length - call->start)
      return std::nullopt;
  }
  return *first;
}

/// Those of the call's tokens that the layer still has.
Queries accepted_queries(const LayerRef& ref, const LastCall& call, Scratch& scratch) {
  const LaneFormat& format = ref.config.format;
  const std::int64_t tokens = std::max<std::int64_t>(ref.layer.length - call.start, 0);
  const std::size_t bytes = call.token_bytes(format);
  auto* const data = scratch.take<std::byte>(tokens * ref.config.heads * bytes);
  std::byte* to = data;
  for (std::int64_t token = 0; token < tokens; ++token) {
    for (const Lane& lane : ref.layer.lanes)
      to = std::copy_n(lane.attachments[kLastCall] + sizeof call + token * bytes, bytes, to);
  }
  return {.tensor =
              Tensor::contiguous(data, format.dtype, tokens,
                                 std::int64_t{ref.config.heads} * call.group, format.queries().dim),
          .group = call.group,
          .scale = call.scale,
          .softcap = call.softcap,
          .length = ref.layer.length};
}

}  // namespace

void note_call(const LayerRef& ref, const Queries& queries) {
  Pool& pool = ref.runtime.pool;
  for (int head = 0; head < ref.config.heads; ++head) {
    Lane& lane = ref.layer.lanes[head];
    if (queries.tokens() > kRollbackReach) {
      lane.attach(pool, kEarlierMemory, nullptr);
      lane.attach(pool, kLastCall, nullptr);
      continue;
    }
    lane.attach(pool, kLastCall, last_call_block(ref, queries, head));
    share_block(pool, lane, kPolicyMemory, kEarlierMemory);
  }
}

void note_tally_changes(const LayerRef& ref, Lane& lane, std::int64_t start,
                        const PositionRange& indices, const float* tally) {
  Scratch scratch;
  auto* const added = scratch.take<Change>(std::max<std::int64_t>(indices.size(), 0));
  std::size_t count = 0;
  for (std::int64_t i = indices.start; i < indices.stop; ++i) {
    const float before = tally_entry(lane, i);
    if (before != tally[i])
      added[count++] = {static_cast<std::int32_t>(start), static_cast<std::int32_t>(i), before};
  }
  const std::span<const Change> old = changes_of(lane);
  const auto first_from = [&](std::int64_t length) {
    return std::partition_point(old.begin(), old.end(),
                                [&](const Change& change) { return change.start < length; });
  };
  const auto own = first_from(start);
  auto kept = std::min(own, first_from(ref.layer.length - kRollbackReach));
  if (own - kept > std::ptrdiff_t{kMostEarlierChanges})
    kept = first_from(std::int64_t{(own - kMostEarlierChanges - 1)->start} + 1);
  set_changes(ref.runtime.pool, lane, {kept, old.end()}, {added, count});
}

void take_back_queries(const LayerRef& ref, const Scorer& scorer) {
  Pool& pool = ref.runtime.pool;
  const std::optional<LastCall> call = last_call_of(ref.layer);
  if (!call || ref.layer.length >= std::int64_t{call->start} + call->tokens) {
    for (Lane& lane : ref.layer.lanes) restore_tally(pool, lane, ref.layer.length);
    return;
  }
  Scratch scratch;
  const Queries accepted = accepted_queries(ref, *call, scratch);
  for (Lane& lane : ref.layer.lanes) {
    lane.tallied = std::min(lane.tallied, lane.held - accepted.tokens());
    restore_tally(pool, lane, ref.layer.length - accepted.tokens());
    share_block(pool, lane, kEarlierMemory, kPolicyMemory);
    lane.attach(pool, kEarlierMemory, nullptr);
    lane.attach(pool, kLastCall, nullptr);
  }
  if (accepted.tokens() == 0) return;
  note_call(ref, accepted);
  scorer.observe(ref, accepted);
  scorer.observe_once_sealed(ref, accepted);
}

bool valid_undo(const LayerConfig& config, const Lane& lane, const Scorer& scorer) {
  const auto earlier = [](const Change& a, const Change& b) { return a.start < b.start; };
  const std::span<const Change> changes = changes_of(lane);
  if (!std::is_sorted(changes.begin(), changes.end(), earlier)) return false;
  if (!changes.empty() && lane.attachments[kTally] == nullptr) return false;
  Lane before;
  before.attachments[kPolicyMemory] = lane.attachments[kEarlierMemory];
  if (!scorer.valid_memory(config, before)) return false;
  std::byte* block = lane.attachments[kLastCall];
  if (block == nullptr) return true;
  if (Pool::size_of(block) < sizeof(LastCall)) return false;
  const LastCall& call = *lane.attachment<LastCall>(kLastCall);
  return call.start >= 0 && call.tokens >= 1 && call.tokens <= kRollbackReach && call.group >= 1 &&
         call.group <= std::numeric_limits<int>::max() / call.tokens &&
         Pool::size_of(block) == call.bytes(config.format);
}

}  // namespace tightkv::detail
