#include "store/plain_rows.h"

#include <algorithm>
#include <cstring>

namespace tightkv::llama {
namespace {

/// So many `copies` of `size` bytes, with strides as in ggml's own calls.
struct Transfer {
  std::size_t in_tensor;
  std::size_t in_rows;
  std::size_t size;
  std::size_t copies = 1;
  std::size_t tensor_stride = 0;
  std::size_t rows_stride = 0;
};

/// One for each run of neighbouring cells, among rows that have so many `tokens`.
std::vector<Transfer> transfers_for(const ggml::Tensor& tensor, bool by_channel,
                                    std::span<const Cell> cells, std::size_t first,
                                    std::size_t tokens) {
  std::vector<Transfer> transfers;
  const auto in_stream = static_cast<std::size_t>(tensor.ne[1]);
  for (std::size_t start = 0, stop = 1; start < cells.size(); start = stop++) {
    while (stop < cells.size() && cells[stop] == cells[stop - 1] + 1 &&
           cells[stop] % in_stream != 0)
      ++stop;
    const std::size_t cell = cells[start];
    const std::size_t unit = by_channel ? tensor.nb[0] : tensor.nb[1];
    transfers.push_back({cell / in_stream * tensor.nb[2] + cell % in_stream * unit,
                         (first + start) * unit, (stop - start) * unit,
                         by_channel ? static_cast<std::size_t>(tensor.ne[0]) : 1, in_stream * unit,
                         tokens * unit});
  }
  return transfers;
}

template <class Tensor, class Byte, class Plain, class Strided>
void carry_out(const Transfer& transfer, Tensor& tensor, Byte* rows, Plain plain, Strided strided) {
  const auto& [in_tensor, in_rows, size, copies, tensor_stride, rows_stride] = transfer;
  if (copies > 1 && strided != nullptr)
    return strided(tensor.buffer, &tensor, rows + in_rows, in_tensor, size, copies, tensor_stride,
                   rows_stride);
  for (std::size_t i = 0; i < copies; ++i)
    plain(tensor.buffer, &tensor, rows + in_rows + i * rows_stride, in_tensor + i * tensor_stride,
          size);
}

}  // namespace

detail::Bytes read_rows(const ggml::Tensor& tensor, bool by_channel, std::span<const Cell> cells) {
  const BufferWatch::Stock& stock = watch_of(tensor.buffer).stock;
  detail::Bytes rows(cells.size() * tensor.nb[1]);
  for (const Transfer& transfer : transfers_for(tensor, by_channel, cells, 0, cells.size()))
    carry_out(transfer, tensor, rows.data(), stock.get, stock.get_strided);
  return rows;
}

void write_rows(ggml::Tensor& tensor, bool by_channel, std::span<const Cell> cells,
                std::span<const std::byte> rows, std::size_t first) {
  const BufferWatch::Stock& stock = watch_of(tensor.buffer).stock;
  for (const Transfer& transfer :
       transfers_for(tensor, by_channel, cells, first, rows.size() / tensor.nb[1]))
    carry_out(transfer, tensor, rows.data(), stock.set, stock.set_strided);
}

std::vector<float> numbers_in(const ggml::Host& host, const ggml::Tensor& tensor, bool by_channel,
                              std::span<const std::byte> rows, std::size_t token) {
  const auto channels = static_cast<std::size_t>(tensor.ne[0]);
  const std::shared_ptr<ggml::Context> context =
      host.context((1 << 14) + 2 * sizeof(float) * channels);
  ggml::Tensor* row = host.new_tensor_3d(context.get(), tensor.type, tensor.ne[0], 1, 1);
  const std::size_t unit = by_channel ? tensor.nb[0] : tensor.nb[1];
  const std::size_t tokens = rows.size() / tensor.nb[1];
  for (std::size_t i = 0; i < tensor.nb[1] / unit; ++i)
    std::memcpy(static_cast<std::byte*>(row->data) + i * unit,
                rows.data() + (i * tokens + token) * unit, unit);
  ggml::Tensor* floats = host.cast(context.get(), row, ggml::kFloat32);
  floats->flags |= ggml::kMustBeComputed;
  host.compute_alone(context.get(), floats);
  const auto* numbers = static_cast<const float*>(floats->data);
  return {numbers, numbers + channels};
}

}  // namespace tightkv::llama
