#pragma once

#include <gtest/gtest.h>

#include <stdexcept>
#include <string_view>

namespace tightkv::test {

/// Whether `call` throws std::invalid_argument with `text` in its message.
template <class Call>
testing::AssertionResult refuses(const Call& call, std::string_view text) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    if (std::string_view(error.what()).find(text) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "refused with: " << error.what();
  }
  return testing::AssertionFailure() << "not refused";
}

}  // namespace tightkv::test
