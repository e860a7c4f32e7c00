#pragma once

#include <cstdint>
#include <exception>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace tightkv::llama {

/// Writes "tightkv: " and the parts as one line of standard error, with all but plain ASCII shown
/// as '?'. It allocates nothing.
void report(std::initializer_list<std::string_view> parts) noexcept;

/// The cause of a failure and its remedy.
std::string_view explain(const std::exception& failure) noexcept;

/// The same line as `report`, unless it has been written before.
void report_once(std::string_view line) noexcept;

/// "8,704".
std::string with_commas(std::int64_t number);

/// "3 layers (0-1, 5)", from ascending numbers.
std::string describe_layers(std::span<const int> numbers);

}  // namespace tightkv::llama
