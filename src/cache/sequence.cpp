#include "arrays/checks.h"
#include "cache/edits.h"
#include "cache/eviction.h"
#include "cache/one_layer.h"
#include "cache/state.h"
#include "cache/steps.h"
#include "common/errors.h"
#include "lanes/read.h"
#include "tightkv/cache.h"

namespace tightkv {

using detail::LockedSequence;
using detail::refuse;

Sequence::Sequence(std::unique_ptr<detail::SequenceState> state) : state_(std::move(state)) {}
Sequence::Sequence(Sequence&&) noexcept = default;
Sequence& Sequence::operator=(Sequence&&) noexcept = default;
Sequence::~Sequence() = default;

void Sequence::attend(int layer, const Tensor& q, const Tensor& k, const Tensor& v,
                      const MutableTensor& out, const AttendOptions& options) {
  const LockedSequence self(*this);
  detail::SequenceState* const state = &*self;
  append_and_attend(*self->cache, {&state, 1}, {q.shape.data(), 1}, layer, q, {k, v}, out, options);
}

void Sequence::attend(int layer, const Tensor& q, const MutableTensor& out,
                      const AttendOptions& options) const {
  attend_only(*LockedSequence(*this), layer, q, out, options);
}

void Sequence::append(int layer, const Tensor& k, const Tensor& v) {
  append_tokens(*LockedSequence(*this), layer, {k, v});
}

std::int64_t Sequence::length(int layer) const {
  return LockedSequence(*this)->layer(layer).layer.length;
}

Tokens Sequence::read(int layer, int head) const {
  const LockedSequence self(*this);
  return read_visible(self->layer(layer), self->lane(layer, head));
}

void Sequence::read_range(int layer, std::int64_t start, const std::optional<MutableTensor>& k,
                          const std::optional<MutableTensor>& v) const {
  const LockedSequence self(*this);
  const detail::LayerRef ref = self->layer(layer);
  if (!k && !v) refuse("k and v are both left out; pass an array for either, or for both");
  const std::int64_t tokens = (k ? k : v)->shape[0];
  const detail::LayerConfig& config = ref.config;
  if (k) {
    detail::check_destination(
        "k", *k, {{tokens, config.heads, config.format.keys.dim}, "[tokens, kv_heads, head_dim]"});
  }
  if (v) {
    detail::check_destination(
        "v", *v,
        {{tokens, config.heads, config.format.values.dim}, "[tokens, kv_heads, value_dim]"});
  }
  check_held(ref, start, tokens);
  if (k) read_side(ref, detail::Side::kKeys, start, *k);
  if (v) read_side(ref, detail::Side::kValues, start, *v);
}

Sequence Sequence::fork() const {
  const LockedSequence self(*this);
  auto copy = std::make_unique<detail::SequenceState>(self->cache, self->layers);
  copy->protected_positions = self->protected_positions;
  return Sequence(std::move(copy));
}

void Sequence::truncate(std::int64_t length) {
  const LockedSequence self(*this);
  if (length < 0) refuse("length is ", length, "; pass 0 or more, or use rollback");
  truncate_layers(*self, length);
}

void Sequence::rollback(std::int64_t tokens) {
  const LockedSequence self(*this);
  const std::int64_t longest = self->length();
  if (tokens < 0 || tokens > longest) {
    refuse("cannot roll back ", tokens, " tokens of ", longest, "; pass 0 to ", longest);
  }
  truncate_layers(*self, longest - tokens);
}

void Sequence::remove(std::int64_t start, std::int64_t stop, bool close_gap) {
  remove_range(*LockedSequence(*this), {start, stop}, close_gap);
}

void Sequence::retain(int layer, int head, std::span<const std::int64_t> positions) {
  retain_positions(*LockedSequence(*this), layer, head, positions);
}

void Sequence::evict(double keep, std::optional<Share> share) {
  evict_fraction(*LockedSequence(*this), keep, nullptr, share);
}

void Sequence::evict(double keep, const Scores& scores, std::optional<Share> share) {
  evict_fraction(*LockedSequence(*this), keep, &scores, share);
}

void Sequence::protect(std::span<const std::int64_t> positions) {
  const LockedSequence self(*this);
  self->protected_positions = checked_protected(*self->cache, positions);
}

std::vector<float> Sequence::scores(int layer, int head) const {
  const LockedSequence self(*this);
  self->lane(layer, head);
  const detail::LayerRef ref = self->layer(layer);
  if (ref.config.window != 0) {
    refuse("layer ", layer, " has a window, so no policy scores it; ask for a layer without one");
  }
  return self->cache->policy.for_sequence(self->layers).score(ref)[head];
}

void Sequence::close() noexcept {
  if (!state_) return;
  const std::lock_guard lock(state_->mutex);
  state_->close();
}

std::vector<detail::PositionRange> detail::runs_held(const Sequence& sequence, int layer,
                                                     int head) {
  const LockedSequence self(sequence);
  return runs_of(self->cache->config(layer), self->lane(layer, head));
}

}  // namespace tightkv
