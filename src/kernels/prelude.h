// Every header that kernels use, included before a target region opens. Their inline functions are
// then baseline code, whichever copy the linker keeps. The *-inl.h files include none of them.
//
// An instruction set defines `supported()` before its region. Inside it, it defines this vector
// layer, and then includes generic/kernels-inl.h. Its vector-inl.h has the following, and ends by
// including generic/vector-inl.h:
//
// - Floats, Ints, Words: vectors of kLanes float, int32 and uint32, with C's operators.
// - kFloatTile: the rows and vectors of a product that fit the registers.
// - mul_add, to_floats, round_to_ints, any_greater.
// - load_halves, store_halves: float16 <-> Floats.
// - load_shorts, store_shorts: uint16 <-> Words.
// - load_bytes, store_bytes: int8 <-> Ints. It may overload pack_bytes too.
//
// Its products come next:
//
// - Dot<bits, signed coefficients> and kCodeTile, for generic/code_product-inl.h.
// - PanelDot<side, few bits>, BFloat16Dot and kPanelTile; see generic/panels/multiplier-inl.h.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <new>
#include <numbers>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>

#include "formats/rotation.h"
#include "kernels/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels/x86_features.h"
#elif defined(__aarch64__)
#include "kernels/arm_intrinsics.h"
#include "system/process.h"
#endif

#define TIGHTKV_PRAGMA(...) _Pragma(#__VA_ARGS__)
#if defined(__clang__)
#define TIGHTKV_BEGIN_TARGET(features) \
  TIGHTKV_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TIGHTKV_END_TARGET TIGHTKV_PRAGMA(clang attribute pop)
#else
#define TIGHTKV_BEGIN_TARGET(features) \
  TIGHTKV_PRAGMA(GCC push_options) TIGHTKV_PRAGMA(GCC target features)
#define TIGHTKV_END_TARGET TIGHTKV_PRAGMA(GCC pop_options)
#endif

// Instrumenting the inlined and unrolled kernels takes a sanitizer minutes, and finds nothing more.
#ifdef TIGHTKV_SANITIZED
#define TIGHTKV_INLINE inline
#define TIGHTKV_INLINE_LAMBDA
#define TIGHTKV_UNROLL
#else
#define TIGHTKV_INLINE [[gnu::always_inline]] inline
#define TIGHTKV_INLINE_LAMBDA __attribute__((always_inline))
// For loops over arrays of vectors, which stay in registers only if every index is a constant.
#define TIGHTKV_UNROLL TIGHTKV_PRAGMA(GCC unroll 16)
#endif

namespace tightkv::detail {

struct Tile {
  int rows;
  int vectors;
};

/// Smaller weights become 0: they change nothing, and their products would be denormal, and slow.
inline constexpr float kLeastExponent = -64;

}  // namespace tightkv::detail
