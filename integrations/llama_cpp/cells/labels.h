// A saved state lists tokens by cell, and a restore puts them in any others. So each token carries
// a label, which says where it was in which strand, in bits that rows/marks.h sets aside. The 128
// bits are spread over the first heads that llama.cpp saves.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "cells/model.h"

namespace tightkv::llama {

struct Label {
  std::uint16_t strand = 0;
  std::int32_t index = 0;
  Token token;
};

class Labels {
 public:
  using Bits = std::array<std::uint64_t, 2>;

  /// Rows that are not `carried` as float16 get no marks, and have remainders in their stead.
  Labels(const Cache& cache, bool carried);

  /// How far the restored rows that have no label may be rounded.
  [[nodiscard]] detail::Precision unlabelled_precision() const;

  /// How many channels of each head carry no record. 0 if rows get neither marks nor labels.
  [[nodiscard]] int set_aside() const { return set_aside_; }

  /// The first so many parts carry the labels.
  [[nodiscard]] int parts() const { return static_cast<int>(places_.size()); }

  /// Writes the share of the label that the part with this number has.
  void write(const Label& label, int part, std::uint16_t* row) const;

  /// Starts to fetch the bytes that `read` needs of a row.
  void prefetch(int part, const std::uint16_t* row) const;

  /// Adds a part's share to bits that started as zeros.
  void read(int part, const std::uint16_t* row, Bits& bits) const;

  /// Nothing if the rows had no label, or have been changed.
  [[nodiscard]] std::optional<Label> decode(const Bits& bits) const;

 private:
  struct Place {
    int nibble;
    int channel;  // The first of four, in a whole row.
  };

  [[nodiscard]] Bits encode(const Label& label) const;

  bool carried_;
  int set_aside_ = 0;
  std::vector<std::vector<Place>> places_;  // By part.
};

}  // namespace tightkv::llama
