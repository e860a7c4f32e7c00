# GCC's own libraries, which each distribution packages in its own way.
include(CheckCXXSourceCompiles)

# Sets `result` to the libgomp that programs load. The file that the linker is given may be a script.
function(tightkv_find_libgomp result)
  separate_arguments(flags UNIX_COMMAND "${CMAKE_CXX_COMPILER_ARG1} ${CMAKE_CXX_FLAGS}")
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} ${flags} -print-file-name=libgomp.so.1
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  if(NOT IS_ABSOLUTE "${path}")
    message(FATAL_ERROR "${CMAKE_CXX_COMPILER} has no libgomp.so.1 to bundle. Install libgomp, "
      "or pass -DTIGHTKV_BUNDLE_OPENMP=OFF.")
  endif()
  # Before CMake 3.28, file(REAL_PATH) goes wrong where ".." follows a link, as it may here.
  execute_process(COMMAND realpath "${path}"
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${path}" PARENT_SCOPE)
endfunction()

# Fedora and RHEL have the archive in a package of its own, and some toolchains' suits only programs.
function(tightkv_prefer_static_libstdcxx target)
  set(CMAKE_POSITION_INDEPENDENT_CODE OFF)  # Or the trial, a program, gets -fPIE after the flag below.
  set(CMAKE_REQUIRED_FLAGS -fPIC)
  set(CMAKE_REQUIRED_LINK_OPTIONS -shared -static-libstdc++)
  check_cxx_source_compiles("#include <stdexcept>\nint main() { throw std::range_error(\"\"); }"
    TIGHTKV_HAS_STATIC_LIBSTDCXX)
  if(TIGHTKV_HAS_STATIC_LIBSTDCXX)
    target_link_options(${target} PRIVATE -static-libstdc++)
  else()
    message(STATUS "${target} will need this system's libstdc++. For a file to give to others, "
      "install libstdc++-static and configure afresh.")
  endif()
endfunction()
