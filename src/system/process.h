// What the library asks of the operating system about memory and the process. posix/ and windows/
// make every such call, and portable/ stands in for them with the C++ standard library alone.
#pragma once

#include <cstddef>
#include <optional>

namespace tightkv::detail::system {

inline constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

/// `bytes` (a multiple of kHugePageBytes) aligned to at least 64, or null.
void* map(std::size_t bytes, bool huge_pages);
void unmap(void* memory, std::size_t bytes);

/// Gives back the physical pages inside a range from `map`. It stays usable, with any contents.
void discard(void* memory, std::size_t bytes);

/// The same, but all of the range then reads as zeros.
void zero(void* memory, std::size_t bytes);

/// Gives back what `malloc` has kept of many small blocks that were freed. It takes milliseconds.
void trim_malloc();

/// Says whether the whole huge pages inside a range from `map` are about to be filled.
void prefer_huge_pages(void* memory, std::size_t bytes, bool huge_pages);

/// In bytes, as `ulimit -v` sets it.
std::optional<std::size_t> address_space_limit();

/// Zeroed memory, for the rest of the process's life, which the user's other processes can find by
/// its name and read. It ends with the process, however that does. Null if there can be none.
void* publish(const char* name, std::size_t bytes);

/// The same, for the members of the process's group too, as a service needs. Only Linux has it.
void* publish_to_group(const char* name, std::size_t bytes);

long process_id();

/// Has `call` run when the process exits, and before a request to end it that the program does not
/// handle itself. It may run on any thread. A process has one such call.
void call_before_ending(void (*call)());

/// True in a child of fork(), which must not wait for threads that it did not inherit. So too once
/// Windows has killed the other threads of a process that ends.
bool forked();

/// Whether the process was such a child before it loaded this library. Only Linux tells.
bool loaded_after_fork();

/// Whether the system vouches for Arm's dot products. A program cannot ask the CPU itself.
bool has_arm_dot_products();

/// The same for all that Armv8.6 has: those, i8mm and bfloat16.
bool has_arm_matrix_products();

}  // namespace tightkv::detail::system
