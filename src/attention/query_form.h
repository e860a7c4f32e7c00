#pragma once

#include <span>

namespace tightkv::detail {

/// The orthonormal Hadamard transform of each so many numbers: 0 for none, or a power of two from 4
/// on. It is its own inverse.
void hadamard(std::span<float> numbers, int size);

/// How an engine's queries differ from those that meet the pages. Each thread undoes it for the
/// rows that it loads, so the engine need not copy them all first.
struct QueryForm {
  int latent_first = 0;  // So many channels, which meet the latent, come before the others.
  int mixed = 0;         // The size of a Hadamard transform that they have been through.

  [[nodiscard]] bool is_plain() const { return latent_first == 0 && mixed == 0; }
  void undo(std::span<float> query) const;
};

}  // namespace tightkv::detail
