// Defines TIGHTKV_ADDRESS_SANITIZER in a build that has it. GCC and Clang say so in different ways.
#pragma once

#if defined(__SANITIZE_ADDRESS__)
#define TIGHTKV_ADDRESS_SANITIZER
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define TIGHTKV_ADDRESS_SANITIZER
#endif
#endif
