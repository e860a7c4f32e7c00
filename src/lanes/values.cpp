#include "lanes/values.h"

#include <array>
#include <bit>
#include <cmath>

#include "common/errors.h"
#include "formats/rotation.h"

namespace tightkv::detail {

void check_values(const Kernels& kernels, std::string_view name, const Tensor& tensor,
                  DType storage) {
  const auto dim = static_cast<int>(tensor.shape[2]);
  const Magnitude limit = overflow_of(storage);
  alignas(64) std::array<float, kMaxHeadDim> row;
  for (std::int64_t token = 0; token < tensor.shape[0]; ++token) {
    for (std::int64_t head = 0; head < tensor.shape[1]; ++head) {
      if (kernels.load_row(row_of(tensor, token, head), tensor.dtype, tensor.strides[2], dim,
                           row.data()) < limit) {
        continue;
      }
      int channel = 0;
      while (std::bit_cast<Magnitude>(std::abs(row[channel])) < limit) ++channel;
      const float value = row[channel];
      const std::string where = message(name, "[", token, ", ", head, ", ", channel, "] is ");
      if (!std::isfinite(value)) {
        refuse(where, std::isnan(value) ? "NaN" : "infinite",
               ", but every value must be finite; check the model, which may have overflowed");
      }
      refuse(where, value, ", which overflows the cache's dtype, ", name_of(storage),
             "; make the cache with dtype=",
             storage == DType::kFloat16 ? R"("bfloat16" or "float32")" : R"("float32")");
    }
  }
}

}  // namespace tightkv::detail
