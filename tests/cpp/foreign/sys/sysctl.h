// Darwin's header, as far as the library uses it.
#pragma once

#include <cstddef>

extern "C" int sysctlbyname(const char* name, void* value, std::size_t* size, void* new_value,
                            std::size_t new_size);
