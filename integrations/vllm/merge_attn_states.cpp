#include <cmath>
#include <limits>

#include "arrays/checks.h"
#include "ops/rows.h"
#include "tightkv/ops.h"
#include "vllm/kv_cache_dtype.h"

namespace tightkv {

using namespace detail;

namespace {

constexpr float kEmpty = -std::numeric_limits<float>::infinity();

/// Attention over one set of tokens.
struct Partial {
  std::string_view output_name;
  std::string_view lse_name;
  Array output;
  Array lse;

  /// FlashAttention 2 marks an empty set with +infinity, and others with -infinity.
  [[nodiscard]] float lse_at(std::int64_t token, std::int64_t head) const {
    const auto value = value_at<float>(lse, head, token);
    return std::isinf(value) ? kEmpty : value;
  }
};

/// Rows are merged one by one, so a result may take the very place of an input.
void check_apart_or_same(std::string_view name, const Array& input, std::string_view result_name,
                         const Array& result) {
  if (input.data == result.data && same_layout(input, result)) return;
  check_apart(name, input, result_name, result);
}

void check_output(const MutableArray& output, std::optional<float> scale) {
  check_destination("output", output, {{kAnySize, kAnySize, kAnySize}, "[tokens, heads, dim]"});
  check_row_length("output", output);
  if (!scale) return check_element("output, without output_scale,", output, kFloats);
  check_scale("output_scale", *scale);
  check_element("output, with output_scale,", output,
                std::array{Element::kFloat8E4M3, Element::kFloat8E5M2});
  if (output.shape[2] > 1 && output.strides[2] != 1 && count_of(output) != 0) {
    refuse("output is ", describe(output), "; pass FP8 output whose last stride is 1");
  }
}

/// Only the first `tokens` of it are used.
void check_partial(const Kernels& kernels, const Partial& partial, std::int64_t tokens,
                   const MutableArray& output, const std::optional<MutableArray>& output_lse) {
  check_array(partial.output_name, partial.output, {output, "[tokens, heads, dim]"});
  check_element(partial.output_name, partial.output, kFloats);
  check_array(partial.lse_name, partial.lse,
              {{output.shape[1], output.shape[0]}, "[heads, tokens]"});
  check_element(partial.lse_name, partial.lse, Element::kFloat32);
  check_apart_or_same(partial.output_name, partial.output, "output", output);
  if (output_lse) check_apart_or_same(partial.lse_name, partial.lse, "output_lse", *output_lse);
  for (std::int64_t head = 0; head < output.shape[1]; ++head) {
    for (std::int64_t token = 0; token < tokens; ++token) {
      const float lse = partial.lse_at(token, head);
      if (std::isnan(lse)) {
        refuse(partial.lse_name, "[", head, ", ", token,
               "] is NaN; pass a number, or infinity for an empty set");
      }
      if (lse == kEmpty) continue;
      check_fits(kernels, partial.output_name, part_of(partial.output, token, head),
                 output.element);
    }
  }
}

/// Fills `row`, and returns its log-sum-exp. An empty set's output may hold anything.
float merge_row(const Kernels& kernels, const Partial& prefix, const Partial& suffix,
                std::int64_t token, std::int64_t head, FloatRow& row) {
  const float a = prefix.lse_at(token, head);
  const float b = suffix.lse_at(token, head);
  const bool suffix_alone = a == kEmpty && b != kEmpty;
  row.load(kernels, part_of((suffix_alone ? suffix : prefix).output, token, head));
  const float top = std::max(a, b);
  if (a == kEmpty || b == kEmpty) return top;
  FloatRow other;
  other.load(kernels, part_of(suffix.output, token, head));
  const float a_weight = std::exp(a - top);
  const float b_weight = std::exp(b - top);
  const float sum = a_weight + b_weight;
  kernels.engines->blend(row.values.data(), a_weight / sum, other.values.data(), b_weight / sum,
                         static_cast<int>(prefix.output.shape[2]));
  return top + std::log(sum);
}

}  // namespace

void ops::merge_attn_states(const MutableArray& output,
                            const std::optional<MutableArray>& output_lse,
                            const Array& prefix_output, const Array& prefix_lse,
                            const Array& suffix_output, const Array& suffix_lse,
                            const MergeOptions& options, const Threads& threads) {
  check_output(output, options.output_scale);
  const std::int64_t tokens = output.shape[0];
  const std::int64_t heads = output.shape[1];
  if (output_lse) {
    check_destination("output_lse", *output_lse, {{heads, tokens}, "[heads, tokens]"});
    check_element("output_lse", *output_lse, Element::kFloat32);
  }
  const std::int64_t with_prefix = options.prefill_tokens_with_context.value_or(tokens);
  if (with_prefix < 0 || with_prefix > tokens) {
    refuse("prefill_tokens_with_context is ", with_prefix, "; use 0 to ", tokens, ", the tokens");
  }
  const Executor executor = executor_of(threads);
  const Kernels& kernels = active_kernels();
  const Partial prefix{"prefix_output", "prefix_lse", prefix_output, prefix_lse};
  const Partial suffix{"suffix_output", "suffix_lse", suffix_output, suffix_lse};
  check_partial(kernels, prefix, with_prefix, output, output_lse);
  check_partial(kernels, suffix, tokens, output, output_lse);

  for_each_index(executor, tokens * heads, output.shape[2], [&](std::int64_t index) {
    const std::int64_t token = index / heads;
    const std::int64_t head = index % heads;
    FloatRow row;
    float lse = suffix.lse_at(token, head);
    if (token < with_prefix) {
      lse = merge_row(kernels, prefix, suffix, token, head, row);
    } else {
      row.load(kernels, part_of(suffix_output, token, head));
    }
    if (options.output_scale) {
      kernels.engines->store_float8(row.values.data(), static_cast<int>(output.shape[2]),
                                    *options.output_scale, float8_type(output.element),
                                    address_of(output, token, head));
    } else {
      row.store(kernels, part_of(output, token, head));
    }
    if (output_lse) set_value(lse, *output_lse, head, token);
  });
}

}  // namespace tightkv
