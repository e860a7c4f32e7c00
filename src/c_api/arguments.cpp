#include "c_api/arguments.h"

#include "formats/format.h"

namespace tightkv::detail {

static_assert(TKV_FLOAT32 == static_cast<int>(DType::kFloat32) &&
              TKV_FLOAT16 == static_cast<int>(DType::kFloat16) &&
              TKV_BFLOAT16 == static_cast<int>(DType::kBFloat16));
static_assert(TKV_EXACT == static_cast<int>(Format::kExact) &&
              TKV_INT2 == static_cast<int>(Format::kInt2));
static_assert(TKV_SHARE_HEAD == static_cast<int>(Share::kHead) &&
              TKV_SHARE_PYRAMID == static_cast<int>(Share::kPyramid));

DType dtype_of(std::string_view name, tkv_dtype dtype) {
  if (dtype < TKV_FLOAT32 || dtype > TKV_BFLOAT16) {
    refuse(name, " has the dtype ", dtype, "; use TKV_FLOAT32, TKV_FLOAT16 or TKV_BFLOAT16");
  }
  return static_cast<DType>(dtype);
}

Format format_of(std::string_view name, tkv_format format) {
  return enum_of(name, format, kFormats.back().format, "TKV_EXACT or a TKV_INT* format");
}

std::optional<Share> share_of(std::string_view name, tkv_share share) {
  if (share == TKV_DEFAULT) return std::nullopt;
  return enum_of(name, share, Share::kPyramid, "the TKV_SHARE_* constants, or TKV_DEFAULT");
}

Tensor input_of(std::string_view name, const tkv_tensor* tensor) {
  const tkv_tensor& given = required(name, tensor);
  return {given.data, dtype_of(name, given.dtype), std::to_array(given.shape),
          std::to_array(given.strides)};
}

MutableTensor output_of(std::string_view name, const tkv_tensor* tensor) {
  const Tensor given = input_of(name, tensor);
  return {const_cast<void*>(given.data), given.dtype, given.shape, given.strides};
}

void check_size(std::string_view name, const void* fields, std::size_t size, std::size_t known) {
  constexpr std::size_t kLargestStruct = 4096;
  if (size <= sizeof(size) || size > kLargestStruct || size % alignof(std::size_t) != 0) {
    refuse(name, " has size ", size, ", but its type has ", known,
           " bytes; initialize it with its TKV_*_INIT");
  }
  const auto* bytes = static_cast<const std::byte*>(fields);
  if (size > known &&
      std::any_of(bytes + known, bytes + size, [](std::byte b) { return b != std::byte{}; })) {
    refuse(name, " sets a field that tightkv ", tkv_version(),
           " does not have; upgrade the library, or leave the field zero");
  }
}

}  // namespace tightkv::detail

tkv_tensor tkv_contiguous(const void* data, tkv_dtype dtype, int64_t tokens, int64_t heads,
                          int64_t dim) {
  // A product that overflows is refused where the tensor is used.
  const auto row = static_cast<int64_t>(static_cast<uint64_t>(heads) * static_cast<uint64_t>(dim));
  return {data, dtype, {tokens, heads, dim}, {row, dim, 1}};
}
