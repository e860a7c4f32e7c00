# An app that has llama.cpp as a part of its own build, as phone apps do. `.ci/hosts static` builds it.
cmake_minimum_required(VERSION 3.21)
project(app C CXX)

add_subdirectory(${LLAMA_CPP_SOURCE} llama.cpp)
include(../../../cmake/llama-cpp.cmake)

add_executable(app app.c)
target_link_libraries(app PRIVATE llama)
