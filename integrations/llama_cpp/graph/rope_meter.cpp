#include "graph/rope_meter.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string_view>

namespace tightkv::llama {
namespace {

constexpr float kNegligible = 1e-5F;

/// [dim][dim]: what the node makes of each unit vector at position 1.
std::vector<float> matrix_of(const ggml::Host& host, const ggml::Tensor& node) {
  const std::int64_t dim = node.ne[0];
  const std::int64_t sections =
      node.src[ggml::kPositions]->ne[0] / std::max<std::int64_t>(node.ne[2], 1);  // 4 for M-RoPE.
  const auto context = host.context(2 * sizeof(float) * dim * dim + (1 << 14));
  ggml::Tensor* units = host.new_tensor_3d(context.get(), ggml::kFloat32, dim, dim, 1);
  ggml::Tensor* turned = host.new_tensor_3d(context.get(), ggml::kFloat32, dim, dim, 1);
  ggml::Tensor* position = host.new_tensor_3d(context.get(), ggml::kInt32, sections, 1, 1);
  for (std::int64_t i = 0; i < dim * dim; ++i)
    static_cast<float*>(units->data)[i] = i / dim == i % dim ? 1 : 0;
  std::fill_n(static_cast<std::int32_t*>(position->data), sections, 1);
  turned->op = node.op;
  turned->op_params = node.op_params;
  turned->flags = node.flags;
  turned->src = node.src;
  turned->src[ggml::kUnturned] = units;
  turned->src[ggml::kPositions] = position;
  host.compute_alone(context.get(), turned);
  const auto* values = static_cast<const float*>(turned->data);
  return {values, values + dim * dim};
}

/// The rope that gives the matrix, if one does.
std::optional<MeasuredRope> rope_giving(std::vector<float> matrix, std::size_t dim) {
  const auto at = [&](std::size_t from, std::size_t to) -> float& {
    return matrix[from * dim + to];
  };
  std::size_t partner = 1;
  while (partner < dim && at(0, partner) == 0) ++partner;
  if (2 * partner > dim) return std::nullopt;
  MeasuredRope found{{.interleaved = partner == 1}, std::hypot(at(0, 0), at(0, partner))};
  if (std::abs(found.stretch - 1) < kNegligible) found.stretch = 1;
  std::size_t pairs = partner == 1 ? dim / 2 : partner;
  while (partner == 1 && at(2 * pairs - 2, 2 * pairs - 2) == 1 &&
         at(2 * pairs - 2, 2 * pairs - 1) == 0)
    --pairs;
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    const std::size_t x = partner == 1 ? 2 * pair : pair;
    const std::size_t y = x + partner;
    const double angle =
        found.rope.inv_freq.emplace_back(std::atan2(double{at(x, y)}, double{at(x, x)}));
    // What is left is the identity, if the matrix was this rotation.
    at(x, x) += static_cast<float>(1 - found.stretch * std::cos(angle));
    at(y, y) += static_cast<float>(1 - found.stretch * std::cos(angle));
    at(x, y) -= static_cast<float>(found.stretch * std::sin(angle));
    at(y, x) += static_cast<float>(found.stretch * std::sin(angle));
  }
  for (std::size_t i = 0; i < dim; ++i) at(i, i) -= 1;
  const auto negligible = [](float value) { return std::abs(value) < kNegligible; };
  return std::all_of(matrix.begin(), matrix.end(), negligible) ? std::optional(found)
                                                               : std::nullopt;
}

std::optional<MeasuredRope> rope_after(const std::vector<float>& matrix, std::size_t dim,
                                       std::size_t skipped) {
  std::vector<float> rest;
  for (std::size_t i = 0; i < matrix.size(); ++i) {
    if (i / dim >= skipped && i % dim >= skipped) {
      rest.push_back(matrix[i]);
    } else if (matrix[i] != (i / dim == i % dim ? 1.0F : 0.0F)) {
      return std::nullopt;
    }
  }
  return rope_giving(std::move(rest), dim - skipped);
}

}  // namespace

ggml::Tensor& unviewed(const ggml::Host& host, const ggml::Tensor& tensor) {
  return host.is_view(tensor) ? unviewed(host, *tensor.src[0]) : const_cast<ggml::Tensor&>(tensor);
}

int hadamard_size(const ggml::Host& host, const ggml::Tensor& node) {
  if (node.op != host.ops.mul_mat) return 0;
  const ggml::Tensor& matrix = *node.src[0];
  const auto size = static_cast<std::size_t>(matrix.ne[0]);
  if (std::string_view(matrix.name.data()).find("_rot") == std::string_view::npos ||
      matrix.type != ggml::kFloat32 || matrix.ne[1] != matrix.ne[0] || size < 4 ||
      !std::has_single_bit(size) || !host.backend_buffer_is_host(matrix.buffer))
    return 0;
  // The rows at the powers of two decide the others.
  for (std::size_t row = 1; row < size; row *= 2) {
    for (std::size_t column = 0; column < size; ++column) {
      const float entry = static_cast<const float*>(matrix.data)[row * size + column] *
                          std::sqrt(static_cast<float>(size));
      if (!(std::abs(entry - ((row & column) != 0 ? -1.0F : 1.0F)) < kNegligible)) return 0;
    }
  }
  return static_cast<int>(size);
}

std::optional<MeasuredRope> RopeMeter::measure(const ggml::Tensor& node, std::int64_t skipped) {
  for (const auto& [other, rope] : measured_) {
    if (other->ne[0] == node.ne[0] && other->op_params == node.op_params &&
        other->src[ggml::kFrequencyFactors] == node.src[ggml::kFrequencyFactors]) {
      return rope;
    }
  }
  return measured_.emplace_back(&node, rope_after(matrix_of(host_, node), node.ne[0], skipped))
      .second;
}

}  // namespace tightkv::llama
