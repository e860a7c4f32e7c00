#include "cells/labels.h"

#include "common/arithmetic.h"
#include "rows/marks.h"

namespace tightkv::llama {
namespace {

// From the lowest bit: strand (16), index (27), token + 1 (21); position + 1 (32), check (32).
constexpr int kNibbles = 32;
constexpr int kIndexShift = 16;
constexpr int kTokenShift = 43;
constexpr std::uint64_t kIndexMask = (1 << 27) - 1;
constexpr std::int32_t kMostTokens = (1 << 21) - 1;

std::uint64_t mixed(std::uint64_t x) {
  for (int round = 0; round < 2; ++round) x = (x ^ (x >> 32)) * 0xd6e8'feb8'6659'fd93;
  return x ^ (x >> 32);
}

}  // namespace

Labels::Labels(const Cache& cache) : cache_(cache) {
  const LayerOptions& layer = cache.options().layers.front();
  if (layer.format == Format::kExact && layer.value_format == Format::kExact) return;
  const std::vector<Part> parts = parts_of(cache);
  int heads = 0;
  for (const Part part : parts) heads += heads_of(cache, part);
  const int nibbles_per_head = detail::ceil_div(kNibbles, heads);
  const int set_aside = detail::kMarkChannels + 4 * nibbles_per_head;
  for (const Part part : parts) {
    if (dim_of(cache, part) < set_aside) return;
  }
  set_aside_ = set_aside;
  for (int nibble = 0; nibble < kNibbles;
       nibble += nibbles_per_head * heads_of(cache, parts[first_nibbles_.size() - 1])) {
    first_nibbles_.push_back(nibble);
  }
}

template <class Visit>
void Labels::for_each_nibble(Part part, const Visit& visit) const {
  int nibble = first_nibbles_[number_of(cache_, part)];
  const int dim = dim_of(cache_, part);
  const int heads = heads_of(cache_, part);
  for (int head = 0; head < heads; ++head) {
    for (int channel = detail::kMarkChannels; channel < set_aside_ && nibble < kNibbles;
         channel += 4)
      visit(nibble++, head * dim + channel);
  }
}

Labels::Bits Labels::encode(const Label& label) const {
  const std::uint64_t token = label.token.id < kMostTokens ? label.token.id + 1 : 0;
  const std::uint64_t where =
      label.strand | (label.index & kIndexMask) << kIndexShift | token << kTokenShift;
  const std::uint64_t position = static_cast<std::uint32_t>(label.token.position) + 1U;
  return {where, position | mixed(mixed(where + set_aside_) + position) << 32};
}

void Labels::write(const Label& label, Part part, std::uint16_t* row) const {
  const Bits bits = encode(label);
  for_each_nibble(part, [&](int nibble, int channel) {
    detail::write_nibble(row + channel, bits[nibble / 16] >> nibble % 16 * 4 & 15);
  });
}

void Labels::read(Part part, const std::uint16_t* row, Bits& bits) const {
  for_each_nibble(part, [&](int nibble, int channel) {
    bits[nibble / 16] |= std::uint64_t{detail::read_nibble(row + channel)} << nibble % 16 * 4;
  });
}

std::optional<Label> Labels::decode(const Bits& bits) const {
  const Label label{static_cast<std::uint16_t>(bits[0]),
                    static_cast<std::int32_t>(bits[0] >> kIndexShift & kIndexMask),
                    {static_cast<std::int32_t>(bits[0] >> kTokenShift) - 1,
                     static_cast<std::int32_t>(static_cast<std::uint32_t>(bits[1]) - 1U)}};
  return set_aside_ != 0 && encode(label) == bits ? std::optional(label) : std::nullopt;
}

}  // namespace tightkv::llama
