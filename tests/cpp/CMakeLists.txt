# GoogleTest: from its sources if TIGHTKV_GTEST_SOURCE names them, as a cross build needs; else the
# installed one; else downloaded.
set(TIGHTKV_GTEST_SOURCE "" CACHE PATH "GoogleTest's sources")
set(BUILD_GMOCK OFF)
set(INSTALL_GTEST OFF)
if(TIGHTKV_GTEST_SOURCE)
  add_subdirectory(${TIGHTKV_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest QUIET)
  if(NOT GTest_FOUND)
    include(FetchContent)
    FetchContent_Declare(googletest
      GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON)
    FetchContent_MakeAvailable(googletest)
  endif()
endif()

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(tightkv_tests ${test_sources} allocation_hooks.cpp main.cpp)
target_include_directories(tightkv_tests PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/integrations .)
target_compile_definitions(tightkv_tests PRIVATE TIGHTKV_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data"
  $<$<BOOL:${TIGHTKV_POSIX}>:TIGHTKV_POSIX> $<$<BOOL:${TIGHTKV_SQLITE}>:TIGHTKV_SQLITE>)
target_compile_options(tightkv_tests PRIVATE -O1)  # Compiling the tests takes longer than running them.
set_source_files_properties(allocation_hooks.cpp main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(tightkv_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(tightkv_tests PRIVATE tightkv tightkv_header_libraries tightkv_llama_cells GTest::gtest)
if(MINGW)
  target_sources(tightkv_tests PRIVATE windows/system.cpp)
  set_source_files_properties(windows/system.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_options(tightkv_tests PRIVATE -static)
endif()
tightkv_warnings(tightkv_tests)
# Some tests initialize C structs as programs written for the first release do.
target_compile_options(tightkv_tests PRIVATE -Wno-missing-field-initializers)

add_test(NAME tightkv_tests COMMAND tightkv_tests --gtest_brief=1)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND TIGHTKV_POSIX)
  file(GLOB system_sources ${PROJECT_SOURCE_DIR}/src/system/*.cpp ${PROJECT_SOURCE_DIR}/src/system/posix/*.cpp
    ${PROJECT_SOURCE_DIR}/src/system/standard/*.cpp)
  add_executable(tightkv_foreign_tests foreign/systems.cpp ${system_sources})
  target_include_directories(tightkv_foreign_tests PRIVATE ${PROJECT_SOURCE_DIR}/src . foreign)
  target_compile_definitions(tightkv_foreign_tests PRIVATE TIGHTKV_AS_DARWIN)
  target_link_options(tightkv_foreign_tests PRIVATE LINKER:--wrap=linkat,--wrap=madvise)
  target_link_libraries(tightkv_foreign_tests PRIVATE GTest::gtest_main)
  tightkv_warnings(tightkv_foreign_tests)
  add_test(NAME tightkv_foreign_tests COMMAND tightkv_foreign_tests --gtest_brief=1)
endif()
