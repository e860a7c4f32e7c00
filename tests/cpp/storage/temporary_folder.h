#pragma once

#include <filesystem>
#include <random>
#include <string>

namespace tightkv::test {

struct TemporaryFolder {
  TemporaryFolder() { std::filesystem::create_directory(path); }
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  const std::filesystem::path path = (std::filesystem::temp_directory_path() / u8"tightkv tést 山 ")
                                         .concat(std::to_string(std::random_device()()));
};

}  // namespace tightkv::test
