#include "attention/output.h"

#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "common/errors.h"

namespace tightkv::detail {

void refuse_overflow(std::int64_t token, std::int64_t head) {
  refuse("attention for q[", token, ", ", head, "] overflows float32; ",
         "use smaller queries, keys or values, or a smaller scale");
}

void SoftmaxOutput::write(const Kernels& kernels, const SoftmaxState& state, int row,
                          std::int64_t token, std::int64_t head) const {
  if (!sink_logits.empty()) {
    const float weight = state.make_room(row, sink_logits[head] * std::numbers::log2e_v<float>);
    state.sum[row] += weight;
  }
  const float sum = state.sum[row];
  const float inverse = sum == 0 ? 0 : 1 / sum;
  const std::span<float> values(state.out_row(row), state.width);
  for (float& value : values) value *= inverse;
  const auto store = [&] {
    return kernels.store_row(values.data(), static_cast<int>(out.shape[2]),
                             row_of(out, token, head), out.dtype, out.strides[2]);
  };
  const Magnitude largest = store();
  if (largest >= overflow_of(DType::kFloat32)) refuse_overflow(token, head);
  if (largest >= overflow_of(out.dtype)) {
    if (overflow_of(value_dtype) > overflow_of(out.dtype)) {
      refuse("the output for q[", token, ", ", head, "] reaches ", std::bit_cast<float>(largest),
             ", which overflows ", name_of(out.dtype), "; pass q or out as ", name_of(value_dtype));
    }
    // Every value fits, so only rounding has carried their mean past the end of the range.
    const auto limit = std::bit_cast<float>(overflow_of(out.dtype) - 1);
    for (float& value : values) value = std::clamp(value, -limit, limit);
    store();
  }
  if (lse != nullptr) {
    lse[token * out.shape[1] + head] = state.log_sum(row) * std::numbers::ln2_v<float>;
  }
}

}  // namespace tightkv::detail
