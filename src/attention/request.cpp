#include "attention/request.h"

#include <array>
#include <cmath>

#include "arrays/checks.h"
#include "common/errors.h"
#include "common/limits.h"
#include "formats/rotation.h"

namespace tightkv::detail {
namespace {

// Far beyond any model's, and small enough to stay finite in the kernels' units.
constexpr float kLargestOption = 1e30F;

bool is_moderate(float value) { return std::abs(value) <= kLargestOption; }

void check_options(const AttendOptions& options, std::int64_t tokens, std::int64_t heads) {
  if (options.scale && !is_moderate(*options.scale)) {
    refuse("scale is ", *options.scale, "; pass a finite number, or leave it out");
  }
  if (options.softcap && (*options.softcap <= 0 || !is_moderate(*options.softcap))) {
    refuse("softcap is ", *options.softcap, "; pass a finite number above 0, or leave it out");
  }
  if (!options.sink_logits.empty() && std::ssize(options.sink_logits) != heads) {
    refuse("sink_logits has ", options.sink_logits.size(), " values, but q has ", heads,
           " heads; pass one for each");
  }
  for (const float logit : options.sink_logits) {
    if (!is_moderate(logit)) refuse("sink_logits holds ", logit, "; pass finite numbers");
  }
  if (options.threads) check_range("threads", *options.threads, 1, kMaxThreads);
  if (options.chunk) check_range("chunk", *options.chunk, 1, kMaxLength);
  if (!options.lse.empty() && std::ssize(options.lse) != tokens * heads) {
    refuse("lse has room for ", options.lse.size(), " values, but q has ", tokens, " tokens of ",
           heads, " heads; pass room for ", tokens * heads);
  }
}

/// A prompt's are many, and one thread reading them all would keep the others waiting.
void check_queries(const Kernels& kernels, const Executor& executor, const Tensor& q) {
  constexpr std::int64_t kValuesPerTask = 1 << 16;
  const std::int64_t tokens = q.shape[0];
  const std::int64_t part = ceil_div(kValuesPerTask, q.shape[1] * q.shape[2]);
  executor.run_if(tokens > part, ceil_div(tokens, part), [&](std::size_t task) {
    const std::int64_t first = static_cast<std::int64_t>(task) * part;
    check_values(kernels, "q", q, DType::kFloat32, {first, std::min(first + part, tokens)});
  });
}

}  // namespace

AttentionRequest::AttentionRequest(const Kernels& kernels, const Executor& executor,
                                   bool may_lack_room, const AttendedLayer& layer, const Tensor& q,
                                   const MutableTensor& out, const AttendOptions& options,
                                   Scratch& scratch)
    : kernels_(kernels), threads_(options.threads), out_(out), lse_(options.lse) {
  const LaneFormat& format = layer.format;
  const std::int64_t tokens = q.shape[0];
  const std::int64_t heads = q.shape[1];
  check_array("q", q,
              {{tokens, heads, format.queries().dim},
               format.latent ? "[tokens, query heads, head_dim + value_dim]"
                             : "[tokens, query heads, head_dim]"});
  if (heads == 0 || heads % layer.heads != 0 || heads > kMaxHeads) {
    refuse("q has ", heads, " heads, but the layer has ", layer.heads,
           " KV heads; pass a multiple of that, up to ", kMaxHeads, ", as [tokens, heads, dim]");
  }
  check_destination("out", out,
                    {{tokens, heads, format.values.dim}, "[tokens, query heads, value_dim]"});
  check_options(options, tokens, heads);
  check_apart("sink_logits", flat_array(options.sink_logits), "out", array_of(out));
  check_apart("sink_logits", flat_array(options.sink_logits), "lse", flat_array(lse_));
  check_queries(kernels, executor, q);

  queries_ = {q, static_cast<int>(heads / layer.heads),
              options.scale.value_or(1 / std::sqrt(static_cast<float>(q.shape[2]))),
              options.softcap.value_or(0),
              Mask{layer.window, layer.sinks, options.chunk.value_or(0), options.causal}};
  queries_.form = layer.query_form;
  output_ = {out, lse_.empty() ? nullptr : lse_.data(), options.sink_logits, format.dtype};
  if (may_lack_room || may_overlap(array_of(q), array_of(out))) {
    auto* copy = scratch.take<std::byte>(tokens * heads * format.values.dim * size_of(out.dtype));
    output_.out = MutableTensor::contiguous(copy, out.dtype, tokens, heads, format.values.dim);
    if (!lse_.empty()) output_.lse = scratch.take<float>(lse_.size());
  }
}

Queries AttentionRequest::queries(std::int64_t first_token, std::int64_t tokens,
                                  std::int64_t length) const {
  Queries part = queries_;
  part.tensor = slice_of(part.tensor, first_token, tokens);
  part.length = length;
  part.first_token = first_token;
  return part;
}

void AttentionRequest::deliver() const noexcept {
  if (output_.out.data == out_.data) return;
  const auto dim = static_cast<int>(out_.shape[2]);
  alignas(64) std::array<float, kMaxHeadDim> row;
  for (std::int64_t token = 0; token < out_.shape[0]; ++token) {
    for (std::int64_t head = 0; head < out_.shape[1]; ++head) {
      kernels_.load_row(row_of(output_.out, token, head), out_.dtype, 1, dim, row.data());
      kernels_.store_row(row.data(), dim, row_of(out_, token, head), out_.dtype, out_.strides[2]);
    }
  }
  std::copy_n(output_.lse, lse_.size(), lse_.begin());
}

}  // namespace tightkv::detail
