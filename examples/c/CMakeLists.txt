cmake_minimum_required(VERSION 3.21)
project(decode LANGUAGES C)

find_package(tightkv 0.1 REQUIRED)

add_executable(decode decode.c)
target_link_libraries(decode PRIVATE tightkv::tightkv)
