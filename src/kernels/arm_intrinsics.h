// Before version 16, Clang declares an extension's intrinsics only if the whole file is compiled
// for it. They are inlined into functions that have the extension, so declaring them is enough.
// That cannot be done for bfloat16, whose type it then lacks.
#pragma once

#if defined(__clang__) && __clang_major__ < 16
#define TIGHTKV_NO_ARM_BFLOAT16
#pragma push_macro("__ARM_FEATURE_DOTPROD")
#pragma push_macro("__ARM_FEATURE_MATMUL_INT8")
// NOLINTBEGIN(bugprone-reserved-identifier)
#define __ARM_FEATURE_DOTPROD 1
#define __ARM_FEATURE_MATMUL_INT8 1
// NOLINTEND(bugprone-reserved-identifier)
#include <arm_neon.h>
#pragma pop_macro("__ARM_FEATURE_DOTPROD")
#pragma pop_macro("__ARM_FEATURE_MATMUL_INT8")
#else
#include <arm_neon.h>
#endif
