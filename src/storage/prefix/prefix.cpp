#include "storage/prefix/prefix.h"

#include <array>

namespace tightkv::detail {

Prefix::Prefix(HashFunction hash, const Roots& roots, const Steps& steps,
               std::span<const std::int64_t> tokens, std::string_view salt)
    : hash_(hash), tokens_(tokens.begin(), tokens.end()), salt_(salt) {
  for (const Root root : {kShared, kOwn}) {
    chains_[root].push_back(roots[root]);
    for (std::int64_t end = steps.first_end; end <= length(); end += kPageTokens) {
      chains_[root].push_back(key(Steps::full(end, 0), root));
    }
  }
}

std::vector<std::byte> Prefix::label(const Part& part, Root root) const {
  const std::array<std::int64_t, 4> place{part.kind, part.end, part.window, part.from};
  const std::array<std::span<const std::byte>, 4> pieces{
      chains_[part.kind == Part::kWhole ? kOwn : root][ceil_div(part.begin(), kPageTokens)],
      std::as_bytes(std::span(place)),
      std::as_bytes(std::span(tokens_).first(part.end).subspan(part.begin())),
      std::as_bytes(std::span(salt_))};
  std::vector<std::byte> label;
  label.reserve(pieces[0].size() + pieces[1].size() + pieces[2].size() + pieces[3].size());
  for (const auto piece : pieces) label.insert(label.end(), piece.begin(), piece.end());
  return label;
}

}  // namespace tightkv::detail
