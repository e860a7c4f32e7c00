// Moves a batch's tokens between llama.cpp's memory and a store's entries. Layers that are served
// go as their pages. The others go as they are, through ggml's own calls, from whichever device.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "buffer/cache_buffer.h"
#include "cells/lines.h"
#include "store/anatomy.h"

namespace tightkv::llama {

using Blobs = std::vector<detail::Bytes>;

/// An entry for the tokens from a depth on, of which so many are a line's.
struct FoundStep {
  std::int64_t start;
  detail::Match match;

  [[nodiscard]] std::int64_t stop() const {
    return start + static_cast<std::int64_t>(match.tokens);
  }
};

/// An entry that is whole, and yet does not fit the caches.
class UnfitEntry : public SnapshotError {
 public:
  UnfitEntry(const char* cause, detail::Match unfit)
      : SnapshotError(cause), match(std::move(unfit)) {}

  detail::Match match;
};

/// Whether the tensor is, or is a view of, one whose tokens are in pages.
bool is_served(const ggml::Tensor& tensor);

/// It holds only until the graph is computed, which may change what is served.
class CacheContents {
 public:
  CacheContents(const ggml::Host& host, const Anatomy& graph);

  /// Of the tensors, their types and the pages' formats.
  [[nodiscard]] const detail::Digest& layout() const { return layout_; }
  [[nodiscard]] std::string format() const;

  /// Whether some layer rounds its tokens once so many have followed them.
  [[nodiscard]] std::optional<std::int64_t> recent() const { return recent_; }

  /// About how far rounding moves a row, as a share of its length.
  [[nodiscard]] double rounding() const { return rounding_; }

  /// The tokens of a line at depths [start, stop). Nothing if they are not as they were computed.
  [[nodiscard]] std::optional<Blobs> read(const Line& line, std::int64_t start, std::int64_t stop,
                                          detail::ExcerptForm form) const;

  /// Gives a line's cells their tokens, up to the depth `stop`. The pages of the first step replace
  /// all that the line has of it, if the step's start came from the store `too`. Throws UnfitEntry.
  void write(const Line& line, std::span<const FoundStep> steps, std::int64_t stop, bool too) const;

  /// How far the token at a depth is from its stored one, as a share of its length. Throws
  /// UnfitEntry.
  [[nodiscard]] double difference(const Line& line, const FoundStep& step,
                                  std::int64_t depth) const;

  /// The same for the recurrent state that a line ends with. Only one that has passed `check_state`
  /// may be written, which cannot be undone.
  void check_state(const detail::Match& match) const;
  [[nodiscard]] Blobs read_state(const Line& line) const;
  void write_state(const Line& line, const detail::Match& match) const;
  [[nodiscard]] double difference_of_state(const Line& line, const detail::Match& match) const;

 private:
  struct Served {
    CacheBuffer* owner;
    std::size_t group;
  };

  /// An entry's blobs: the layout, then the pages of each that is served, then the other rows.
  void check(const FoundStep& step) const;
  [[nodiscard]] Sequence pages_of(const FoundStep& step, std::size_t served) const;
  [[nodiscard]] std::span<const std::byte> rows_of(const FoundStep& step, std::size_t plain) const;
  [[nodiscard]] std::span<const Cell> cells_of(const Line& line, std::size_t group,
                                               std::int64_t start, std::int64_t stop) const;
  void write_pages(const Line& line, std::span<const FoundStep> steps, std::int64_t stop, bool too,
                   std::size_t served) const;

  const ggml::Host& host_;
  const Anatomy& graph_;
  std::vector<Served> served_;
  std::vector<const RowWrite*> plain_;
  detail::Digest layout_{};
  std::optional<std::int64_t> recent_;
  double rounding_ = 0;
};

}  // namespace tightkv::llama
