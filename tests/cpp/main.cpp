// Runs every test once on each instruction set that this CPU has, or on the one in TIGHTKV_ISA.
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <string>

#include "tightkv/isa.h"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (std::getenv("TIGHTKV_ISA") != nullptr) return RUN_ALL_TESTS();
  int failures = 0;
  for (const std::string_view isa : tightkv::supported_isas()) {
#ifdef _WIN32
    _putenv_s("TIGHTKV_ISA", std::string(isa).c_str());
#else
    setenv("TIGHTKV_ISA", std::string(isa).c_str(), 1);
#endif
    std::cout << "Instruction set: " << tightkv::isa() << std::endl;
    failures += RUN_ALL_TESTS();
    // These are slow, and do the same on every instruction set.
    if (GTEST_FLAG_GET(filter) == "*") GTEST_FLAG_SET(filter, "-*OutOfMemory*");
  }
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
