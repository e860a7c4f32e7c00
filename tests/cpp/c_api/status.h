#pragma once

#include <gtest/gtest.h>

#include <string_view>

#include "tightkv/c_api.h"

namespace tightkv::test {

inline testing::AssertionResult ok(tkv_status status) {
  return status == TKV_OK ? testing::AssertionSuccess()
                          : testing::AssertionFailure() << tkv_last_error();
}

/// Whether a call failed with `text` in its message.
inline testing::AssertionResult fails(tkv_status status, std::string_view text,
                                      tkv_status expected = TKV_INVALID_ARGUMENT) {
  if (status == expected &&
      std::string_view(tkv_last_error()).find(text) != std::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ": " << tkv_last_error();
}

}  // namespace tightkv::test
