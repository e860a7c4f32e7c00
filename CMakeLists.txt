cmake_minimum_required(VERSION 3.21)
project(tightkv VERSION 0.3.0 LANGUAGES CXX)  # The Python package reads its version here too.

option(TIGHTKV_PYTHON "Build the Python extension" OFF)
option(TIGHTKV_TESTS "Build the C++ tests" OFF)
option(TIGHTKV_ENGINES "Link the operations of vLLM, Cactus and other engines into the library" ON)
option(TIGHTKV_CUDA "Build the CUDA kernel" OFF)
option(TIGHTKV_EXECUTORCH "Build the kernel library for the runtime of ExecuTorch" OFF)
# On a Mac, torch brings an OpenMP of its own, and a second one in the process aborts it.
if(APPLE AND TIGHTKV_PYTHON)
  set(openmp_default OFF)
else()
  set(openmp_default ON)
endif()
option(TIGHTKV_OPENMP "Use OpenMP for threads, where the compiler has it" ${openmp_default})
option(TIGHTKV_POSIX "Call the operating system, rather than only the standard library" ${UNIX})
if(MINGW)
  set(system_folder windows)
elseif(TIGHTKV_POSIX)
  set(system_folder posix)
else()
  set(system_folder portable)
endif()
string(COMPARE NOTEQUAL ${system_folder} portable calls_system)
option(TIGHTKV_SQLITE "Keep an index of each store in a directory, with SQLite" ${calls_system})
option(TIGHTKV_FETCH_SQLITE "Download and compile SQLite, rather than use the system's" ${MINGW})
option(TIGHTKV_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

function(tightkv_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow $<$<BOOL:${TIGHTKV_WERROR}>:-Werror>)
  if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_compile_options(${target} PRIVATE -Wno-subobject-linkage)  # It takes sources for headers.
  endif()
endfunction()

include(cmake/header_libraries.cmake)
include(cmake/runtimes.cmake)

# How the library's own code is compiled, wherever it is linked.
function(tightkv_internal target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:tightkv_header_libraries>)
  # Fused operations are written out, so results do not depend on the optimizer. Nothing reads errno,
  # and without it square roots vectorize.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    # That pass hoists every load of an unrolled product, and so spills its accumulators.
    target_compile_options(${target} PRIVATE -fno-schedule-insns)
  endif()
  tightkv_warnings(${target})
endfunction()

# The core, but for the one file that may use OpenMP, which the llama.cpp plugin must not bring along.
set(executor_source ${PROJECT_SOURCE_DIR}/src/common/executor.cpp)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(REMOVE_ITEM sources ${executor_source})
list(FILTER sources EXCLUDE REGEX "/src/system/[a-z]+/[a-z_]+\\.cpp$")
file(GLOB system_sources CONFIGURE_DEPENDS src/system/${system_folder}/*.cpp)
if(NOT MINGW)
  file(GLOB standard_sources CONFIGURE_DEPENDS src/system/standard/*.cpp)
endif()
list(APPEND sources ${system_sources} ${standard_sources})
list(FILTER sources EXCLUDE REGEX "/libraries\\.cpp$")  # Only the plugin has it.
add_library(tightkv_core OBJECT ${sources})
tightkv_internal(tightkv_core)

# Code that handles settings, arguments and file names takes next to no time, but much space.
if(NOT CMAKE_UNITY_BUILD)
  file(GLOB cold_sources src/storage/co*.cpp src/storage/json.cpp src/storage/settings*.cpp
    src/storage/versions.cpp src/storage/prefix/*.cpp src/storage/prefix/named/*.cpp
    src/storage/save_and_load.cpp src/storage/snapshot_*.cpp src/c_api/*.cpp src/cache/config.cpp
    src/cache/*option*.cpp src/cache/state.cpp src/cache/late_scores.cpp src/eviction/policy.cpp
    src/cache/cache.cpp src/cache/sequence.cpp src/cache/edits.cpp src/cache/eviction.cpp
    src/cache/splice.cpp src/arrays/*.cpp src/attention/request.cpp src/storage/lane_checks.cpp
    src/eviction/scoring_function.cpp src/formats/dtype.cpp src/formats/format.cpp
    src/lanes/filing.cpp src/paging/page_file.cpp src/kernels/dispatch.cpp
    src/common/thread_*.cpp src/system/*.cpp src/system/*/*.cpp)
  set_source_files_properties(${cold_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
  # At -O3 these kernels are much larger, and no faster.
  set_source_files_properties(src/kernels/scalar/kernels.cpp src/kernels/avx512/kernels.cpp PROPERTIES
    COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
endif()

# The shared library then leaves out what only the plugin calls.
if(BUILD_SHARED_LIBS)
  target_compile_options(tightkv_core PRIVATE -ffunction-sections -fdata-sections)
endif()

# With CMAKE_UNITY_BUILD, each folder but the kernels' is compiled as one file, which is faster.
set_target_properties(tightkv_core PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  if(source MATCHES ".*/src/([a-z_]+)/" AND NOT CMAKE_MATCH_1 STREQUAL "kernels")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1})
  endif()
endforeach()

add_library(tightkv ${executor_source} $<TARGET_OBJECTS:tightkv_core>)
add_library(tightkv::tightkv ALIAS tightkv)
target_compile_features(tightkv PUBLIC cxx_std_20)
target_include_directories(tightkv PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
tightkv_internal(tightkv)

find_package(Threads REQUIRED)
target_link_libraries(tightkv PRIVATE Threads::Threads)
if(TIGHTKV_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(tightkv PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

if(TIGHTKV_SQLITE)
  if(TIGHTKV_FETCH_SQLITE)
    include(cmake/sqlite_from_source.cmake)
  else()
    find_package(SQLite3 3.24)
  endif()
  if(NOT TIGHTKV_FETCH_SQLITE AND NOT SQLite3_FOUND)
    message(FATAL_ERROR "SQLite was not found. Install libsqlite3-dev or your system's equivalent, "
      "or pass -DTIGHTKV_SQLITE=OFF.")
  endif()
  target_compile_definitions(tightkv_core PRIVATE TIGHTKV_SQLITE)
  target_include_directories(tightkv_core SYSTEM PRIVATE ${SQLite3_INCLUDE_DIRS})
  target_link_libraries(tightkv PRIVATE
    $<BUILD_INTERFACE:${SQLite3_LIBRARIES}> $<INSTALL_INTERFACE:sqlite3>)
endif()

# The sources of the calling folder, as the target tightkv_NAME, which becomes part of the library.
function(tightkv_engine name)
  file(GLOB engine_sources CONFIGURE_DEPENDS *.cpp)
  add_library(tightkv_${name} OBJECT ${engine_sources})
  tightkv_internal(tightkv_${name})
  if(NOT CMAKE_UNITY_BUILD)
    list(FILTER engine_sources INCLUDE REGEX "/(c_api|options|pools|paged_batch)\\.cpp$")
    set_source_files_properties(${engine_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
  endif()
  target_include_directories(tightkv_${name} PRIVATE ${PROJECT_SOURCE_DIR}/integrations)
  target_sources(tightkv PRIVATE $<TARGET_OBJECTS:tightkv_${name}>)
endfunction()

if(TIGHTKV_ENGINES)
  add_subdirectory(integrations/ops)
  add_subdirectory(integrations/vllm)
  add_subdirectory(integrations/cactus)
elseif(TIGHTKV_PYTHON OR TIGHTKV_TESTS OR TIGHTKV_CUDA)
  message(FATAL_ERROR "The Python extension, the tests and the CUDA kernel need TIGHTKV_ENGINES=ON")
endif()

include(cmake/package.cmake)

add_subdirectory(integrations/llama_cpp)

if(TIGHTKV_PYTHON)
  add_subdirectory(python/bindings)
endif()

if(TIGHTKV_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

if(TIGHTKV_CUDA)
  add_subdirectory(integrations/cuda)
endif()

if(TIGHTKV_EXECUTORCH)
  add_subdirectory(integrations/executorch)
endif()
