# A project of its own, since it takes Clang and instruments the library. See .ci/fuzz.
cmake_minimum_required(VERSION 3.21)
project(tightkv_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
include(${root}/cmake/header_libraries.cmake)

# Only what a loaded sequence can reach, and only the scalar kernels, whose every access is checked.
foreach(folder arrays attention cache common eviction eviction/policies formats kernels/scalar lanes paging storage
               system system/posix system/standard)
  file(GLOB found CONFIGURE_DEPENDS ${root}/src/${folder}/*.cpp)
  list(APPEND sources ${found})
endforeach()

add_executable(snapshot_fuzzer snapshot_fuzzer.cpp ${sources})
target_include_directories(snapshot_fuzzer PRIVATE ${root}/include ${root}/src ${root}/tests/cpp)
target_compile_definitions(snapshot_fuzzer PRIVATE TIGHTKV_TEST_DATA="${root}/tests/data" TIGHTKV_SANITIZED _GLIBCXX_ASSERTIONS)
target_precompile_headers(snapshot_fuzzer PRIVATE <algorithm> <filesystem> <functional> <map> <mutex> <sstream>)
target_link_libraries(snapshot_fuzzer PRIVATE tightkv_header_libraries)

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(snapshot_fuzzer PRIVATE -gline-tables-only ${sanitizers})
target_link_options(snapshot_fuzzer PRIVATE ${sanitizers})

# A short run spends longer compiling than fuzzing, so only the hot files are optimized. Coverage of
# those that do arithmetic would lead to no new input.
set_source_files_properties(${root}/src/storage/container.cpp ${root}/src/storage/json.cpp
  PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(
  ${root}/src/formats/page.cpp ${root}/src/kernels/scalar/kernels.cpp ${root}/src/storage/hash.cpp
  PROPERTIES COMPILE_OPTIONS "-O1;-fno-sanitize=fuzzer" SKIP_PRECOMPILE_HEADERS ON)
