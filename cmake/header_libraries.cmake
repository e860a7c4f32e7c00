# The header-only libraries that the core is compiled with, as the target tightkv_header_libraries.
# Each comes from the system or, failing that, from its package on PyPI.

set(header_links ${PROJECT_BINARY_DIR}/header_libraries)
file(MAKE_DIRECTORY ${header_links})

# These two set `folder` to where they find the header.

function(tightkv_nlohmann_from_pypi)
  if(NOT Python_EXECUTABLE)
    find_package(Python QUIET COMPONENTS Interpreter)
  endif()
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('nlohmann_json').origin)"
    OUTPUT_VARIABLE init_file OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(init_file)
    cmake_path(REPLACE_FILENAME init_file include OUTPUT_VARIABLE folder)
    set(folder ${folder} PARENT_SCOPE)
  endif()
endfunction()

# The wheels of xxhash have no header, so it cannot be a build requirement. Its source archive has.
function(tightkv_xxhash_from_pypi)
  include(FetchContent)
  cmake_policy(VERSION 3.21...3.24)
  FetchContent_Declare(xxhash
    URL https://files.pythonhosted.org/packages/02/84/30869e01909fb37a6cc7e18688ee8bf1e42d57e7e0777636bd47524c43c7/xxhash-3.6.0.tar.gz
    URL_HASH SHA256=f0162a78b13a0d7617b2845b90c763339d1f1d82bb04a4b07f4ab535cc5e05d6)
  FetchContent_MakeAvailable(xxhash)
  set(folder ${xxhash_SOURCE_DIR}/deps/xxhash PARENT_SCOPE)
endfunction()

# Links the file or folder `name` into `header_links`. Putting the folder that holds it on the
# include path instead would show a cross compiler all the host's other headers.
function(tightkv_find_header name from_pypi remedy)
  find_path(folder ${name} PATHS /usr/local/include /usr/include NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
  if(NOT folder)
    cmake_language(CALL ${from_pypi})
  endif()
  if(NOT EXISTS ${folder}/${name})
    message(FATAL_ERROR "${name} was not found. ${remedy}")
  endif()
  message(STATUS "Found ${name}: ${folder}")
  file(CREATE_LINK ${folder}/${name} ${header_links}/${name} SYMBOLIC)
endfunction()

tightkv_find_header(nlohmann tightkv_nlohmann_from_pypi
  "Install nlohmann-json3-dev or your system's equivalent, or run: pip install nlohmann-json")
tightkv_find_header(xxhash.h tightkv_xxhash_from_pypi
  "Install libxxhash-dev or your system's equivalent.")

add_library(tightkv_header_libraries INTERFACE)
target_include_directories(tightkv_header_libraries SYSTEM INTERFACE ${header_links})
