// The options that give a cache's bytes their meaning, or decide how a sequence goes on, as a JSON
// object whose members are the keywords of Python's `Cache`.
#pragma once

#include <string>
#include <string_view>

#include "tightkv/options.h"

namespace tightkv::detail {

class Settings {
 public:
  /// From options that have been resolved.
  explicit Settings(const CacheOptions& options);

  /// Those of a store's prefixes, whose pages depend on no policy and no budget.
  static Settings of_prefixes(CacheOptions options);

  /// Those of what a store keeps whole. Caches share them, whatever their summaries.
  static Settings of_store(CacheOptions options);

  /// As a snapshot has them.
  [[nodiscard]] const std::string& text() const { return text_; }

  /// The same with RoPE's frequencies coarsely rounded, since machines differ in their last bits.
  /// Prefix keys are made from it, so for the same options it never changes.
  [[nodiscard]] std::string portable_text() const;

  /// Throws SnapshotError, naming each setting in which a snapshot's `text` differs.
  void check(std::string_view saved_text) const;

 private:
  std::string text_;
};

/// A snapshot's settings, with those that it leaves out filled in. Throws SnapshotError.
std::string with_defaults(std::string_view saved_text);

}  // namespace tightkv::detail
