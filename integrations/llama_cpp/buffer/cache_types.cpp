#include "buffer/cache_types.h"

#include <algorithm>
#include <string_view>

#include "cells/cell.h"
#include "common/errors.h"

namespace tightkv::llama {
namespace {

struct KnownType {
  std::string_view name;
  std::size_t numbers;
  std::size_t bytes;
  std::size_t header_bytes;
  Format limit;
};

/// As in ggml-common.h. A float8 has finer steps near 0 than any page, so it is kept whole.
constexpr auto kKnownTypes = std::to_array<KnownType>({
    {"q8_0", 32, 34, 2, Format::kInt8},
    {"q5_1", 32, 24, 4, Format::kInt8},
    {"q5_0", 32, 22, 2, Format::kInt8},
    {"q4_1", 32, 20, 4, Format::kInt4},
    {"q4_0", 32, 18, 2, Format::kInt4},
    {"iq4_nl", 32, 18, 2, Format::kInt4},
    {"f8_e4m3", 1, 1, 1, Format::kInt8},
});

}  // namespace

CacheType cache_type(const ggml::Host& host, int type) {
  if (type == ggml::kFloat16) return {};
  const ggml::TypeTraits& traits = *host.get_type_traits(type);
  const auto* known =
      std::find_if(kKnownTypes.begin(), kKnownTypes.end(), [&](const KnownType& each) {
        return each.name == host.type_name(type) && traits.name == host.type_name(type) &&
               std::cmp_equal(each.numbers, traits.block_numbers) &&
               each.bytes == traits.block_bytes;
      });
  if (known == kKnownTypes.end() || traits.to_floats == nullptr || traits.from_floats == nullptr) {
    throw Unservable(detail::message("their type is ", host.type_name(type)),
                     "leave out -ctk and -ctv, and choose a format with TIGHTKV_FORMAT");
  }
  return {BlockType{traits.to_floats, traits.from_floats, known->numbers, known->bytes,
                    known->header_bytes, type == ggml::kQ8_0},
          known->limit};
}

}  // namespace tightkv::llama
