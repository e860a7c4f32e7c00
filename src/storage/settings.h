#pragma once

#include <string>
#include <string_view>

#include "tightkv/options.h"

namespace tightkv::detail {

/// The options that give a cache's bytes their meaning, or decide how a sequence goes on.
class Settings {
 public:
  /// From options that have been resolved.
  explicit Settings(const CacheOptions& options);

  /// A JSON object, whose members are the keywords of Python's `Cache`.
  [[nodiscard]] const std::string& text() const { return text_; }

  /// The same with RoPE's frequencies coarsely rounded, since machines differ in their last bits.
  [[nodiscard]] const std::string& portable_text() const { return portable_text_; }

  /// Throws SnapshotError, naming each setting in which a snapshot's `text` differs.
  void check(std::string_view saved_text) const;

 private:
  std::string text_;
  std::string portable_text_;
};

}  // namespace tightkv::detail
