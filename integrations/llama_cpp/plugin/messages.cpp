#include "plugin/messages.h"

#include <array>
#include <cstdio>
#include <mutex>
#include <new>
#include <set>

namespace tightkv::llama {

void report(std::initializer_list<std::string_view> parts) noexcept {
  std::array<char, 1024> line{};
  std::size_t size = 0;
  for (const std::string_view part : parts) {
    for (const char letter : part.substr(0, line.size() - 1 - size)) {
      line[size++] = letter >= ' ' && letter <= '~' ? letter : '?';
    }
  }
  std::fprintf(stderr, "tightkv: %s\n", line.data());
}

std::string_view explain(const std::exception& failure) noexcept {
  if (dynamic_cast<const std::bad_alloc*>(&failure) == nullptr) return failure.what();
  return "out of memory; free some, or use a shorter context or a smaller TIGHTKV_FORMAT";
}

void report_once(std::string_view line) noexcept try {
  static std::mutex mutex;
  static auto* const told = new std::set<std::string>;  // ggml may call while the program exits.
  const std::lock_guard lock(mutex);
  if (told->emplace(line).second) report({line});
} catch (const std::exception&) {
  report({line});
}

std::string with_commas(std::int64_t number) {
  std::string text = std::to_string(number);
  for (auto at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(text.begin() + at, ',');
  return text;
}

std::string describe_layers(std::span<const int> numbers) {
  std::string list;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    list.append(first == 0 ? "" : ", ").append(std::to_string(numbers[first]));
    if (last != first) list.append("-").append(std::to_string(numbers[last]));
  }
  return std::to_string(numbers.size()) + (numbers.size() == 1 ? " layer (" : " layers (") + list +
         ")";
}

}  // namespace tightkv::llama
