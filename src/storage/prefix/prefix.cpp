#include "storage/prefix/prefix.h"

#include <array>

namespace tightkv::detail {

Prefix::Prefix(HashFunction hash, const Digest& root, const Steps& steps,
               std::span<const std::int64_t> tokens, std::string_view salt)
    : hash_(hash), tokens_(tokens.begin(), tokens.end()), salt_(salt), chain_{root} {
  for (std::int64_t end = steps.first_end; end <= length(); end += kPageTokens) {
    chain_.push_back(key(Steps::full(end, 0)));
  }
}

std::vector<std::byte> Prefix::label(const Part& part) const {
  const std::array<std::int64_t, 4> place{part.kind, part.end, part.window, part.from};
  const std::array<std::span<const std::byte>, 4> pieces{
      chain_[ceil_div(part.begin(), kPageTokens)], std::as_bytes(std::span(place)),
      std::as_bytes(std::span(tokens_).first(part.end).subspan(part.begin())),
      std::as_bytes(std::span(salt_))};
  std::vector<std::byte> label;
  label.reserve(pieces[0].size() + pieces[1].size() + pieces[2].size() + pieces[3].size());
  for (const auto piece : pieces) label.insert(label.end(), piece.begin(), piece.end());
  return label;
}

}  // namespace tightkv::detail
