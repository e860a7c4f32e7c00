cmake_minimum_required(VERSION 3.21)
project(decode LANGUAGES C)

# Uses an installed tightkv if there is one, and otherwise builds it from source.
find_package(tightkv 0.1 QUIET)
if(NOT tightkv_FOUND)
  enable_language(CXX)
  include(FetchContent)
  # Outside this repository, give GIT_REPOSITORY and GIT_TAG instead.
  FetchContent_Declare(tightkv SOURCE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../..)
  FetchContent_MakeAvailable(tightkv)
endif()

add_executable(decode decode.c)
target_link_libraries(decode PRIVATE tightkv::tightkv)
