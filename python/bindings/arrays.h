// NumPy arrays and torch tensors, read in place. Neither library is needed at build time, and torch
// is never imported. DLPack would serve for both, but takes microseconds, and lacks ml_dtypes.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>

#include "tightkv/array.h"
#include "tightkv/tensor.h"

namespace tightkv::python {

namespace nb = nanobind;

class Array {
 public:
  enum class Use : std::uint8_t {
    kRead,
    kWrite,
    kFill,  // One from `empty_like`, which needs none of the care that a caller's does.
  };
  enum class Kind : std::uint8_t {
    kTokens,  // Floats of shape [tokens, heads, dim], for `input` and `output`.
    kAny,     // Any element and rank of `ops::Array`, for `view`.
  };

  /// `name` is the argument's, for errors.
  Array(const char* name, nb::handle object, Use use = Use::kRead, Kind kind = Kind::kTokens);

  /// A new array of the same library.
  [[nodiscard]] nb::object empty_like(std::int64_t dim) const;
  /// A new float32 array of the same library, [tokens, heads], and its data.
  [[nodiscard]] std::pair<nb::object, float*> empty_per_head() const;

  [[nodiscard]] Tensor input() const { return tensor<const void>(); }
  [[nodiscard]] MutableTensor output() const { return tensor<void>(); }
  [[nodiscard]] const ops::MutableArray& view() const { return view_; }

 private:
  template <class Void>
  [[nodiscard]] BasicTensor<Void> tensor() const {
    return {view_.data,
            static_cast<DType>(view_.element),
            {view_.shape[0], view_.shape[1], view_.shape[2]},
            {view_.strides[0], view_.strides[1], view_.strides[2]}};
  }

  void read_numpy(const char* name, Use use, Kind kind);
  void read_torch(const char* name, Use use, Kind kind);

  nb::object object_;
  bool is_torch_ = false;
  ops::MutableArray view_;
};

}  // namespace tightkv::python
