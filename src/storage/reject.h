// How a snapshot is refused.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "common/errors.h"
#include "tightkv/errors.h"

namespace tightkv::detail {

/// The file may well be sound, so a store leaves it for the release that can read it.
class NewerSnapshot : public SnapshotError {
 public:
  using SnapshotError::SnapshotError;
};

/// A file's own text, cut short and unable to drive a terminal.
inline std::string printable(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  std::string shown(text.substr(0, kLongest));
  const auto unsafe = [](unsigned char c) { return c < ' ' || c > '~'; };
  std::replace_if(shown.begin(), shown.end(), unsafe, '?');
  return text.size() > kLongest ? shown + "..." : shown;
}

/// The parts finish a sentence that starts "the snapshot".
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(const Parts&... parts) {
  throw SnapshotError(message("the snapshot ", parts...));
}

template <class... Parts>
[[noreturn]] void reject_damaged(const Parts&... parts) {
  reject("is damaged: ", parts..., "; restore it from a copy, or compute it again");
}

/// `kind` is "setting", "tensor" and the like.
[[noreturn]] inline void reject_unknown(std::string_view kind, std::string_view name) {
  throw NewerSnapshot(message("the snapshot has the ", kind, " \"", printable(name),
                              "\", which this release does not know; if it comes from a newer "
                              "one, upgrade tightkv"));
}

}  // namespace tightkv::detail
