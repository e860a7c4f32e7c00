// The kernels of kernels/engine_kernels.h.

#include "kernels/generic/engines/float8-inl.h"
#include "kernels/generic/engines/gather-inl.h"
#include "kernels/generic/engines/int8-inl.h"

void blend(float* row, float weight, const float* other, float other_weight, int count) {
  scale_row(row, count, weight);
  add_scaled_row(row, other, count, other_weight);
}

constexpr EngineKernels kEngineTable{
    .store_float8 = store_float8,
    .quantize = quantize_group,
    .dequantize = dequantize_group,
    .blend = blend,
    .gather_keys = gather<Side::kKeys>,
    .gather_values = gather<Side::kValues>,
};
