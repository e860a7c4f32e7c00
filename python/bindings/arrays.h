// NumPy arrays and torch tensors, read in place. Neither library is needed at build time, and torch
// is never imported. DLPack would serve for both, but takes microseconds, and lacks ml_dtypes.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>

#include "tightkv/tensor.h"

namespace tightkv::python {

namespace nb = nanobind;

/// An array of shape [tokens, heads, dim].
class Array {
 public:
  enum class Use : std::uint8_t { kRead, kWrite };

  /// `name` is the argument's, for errors.
  Array(const char* name, nb::handle object, Use use = Use::kRead);

  /// A new array of the same library.
  [[nodiscard]] nb::object empty_like(std::int64_t dim) const;
  /// A new float32 array of the same library, [tokens, heads], and its data.
  [[nodiscard]] std::pair<nb::object, float*> empty_per_head() const;

  [[nodiscard]] Tensor input() const {
    return {tensor_.data, tensor_.dtype, tensor_.shape, tensor_.strides};
  }
  [[nodiscard]] const MutableTensor& output() const { return tensor_; }

 private:
  void read_numpy(const char* name, Use use);
  void read_torch(const char* name, Use use);

  nb::object object_;
  bool is_torch_ = false;
  MutableTensor tensor_;
};

}  // namespace tightkv::python
