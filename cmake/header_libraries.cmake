# The header-only libraries that the core is compiled with, as the target tightkv_header_libraries.
# Each comes from the system or, failing that, from its package on PyPI.

set(header_links ${PROJECT_BINARY_DIR}/header_libraries)
file(MAKE_DIRECTORY ${header_links})

# These two set `folder` to where they find the header, and leave it be if they do not.

function(tightkv_nlohmann_from_pypi)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('nlohmann_json').origin)"
    OUTPUT_VARIABLE init_file OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(init_file)
    cmake_path(REPLACE_FILENAME init_file include OUTPUT_VARIABLE folder)
    set(folder ${folder} PARENT_SCOPE)
  endif()
endfunction()

# The wheels of xxhash have no header, so it cannot be a build requirement. Its source archive has,
# and takes 85 kB. pip fetches it from whichever index it is set up for, and verifies it.
function(tightkv_xxhash_from_pypi)
  set(version 3.6.0)
  set(sha256 f0162a78b13a0d7617b2845b90c763339d1f1d82bb04a4b07f4ab535cc5e05d6)
  set(download ${PROJECT_BINARY_DIR}/xxhash)
  set(sources ${download}/xxhash-${version})
  if(NOT EXISTS ${sources}/deps/xxhash/xxhash.h)
    file(WRITE ${download}/requirements.txt "xxhash==${version} --hash=sha256:${sha256}\n")
    execute_process(
      COMMAND ${Python_EXECUTABLE} -m pip download --quiet --no-deps --no-binary xxhash
              --requirement ${download}/requirements.txt --dest ${download})
    if(NOT EXISTS ${sources}.tar.gz)
      return()
    endif()
    file(ARCHIVE_EXTRACT INPUT ${sources}.tar.gz DESTINATION ${download})
  endif()
  set(folder ${sources}/deps/xxhash PARENT_SCOPE)
endfunction()

# Links the file or folder `name` into `header_links`. Putting the folder that holds it on the
# include path instead would show a cross compiler all the host's other headers.
function(tightkv_find_header name from_pypi remedy)
  find_path(folder ${name} PATHS /usr/local/include /usr/include NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
  if(NOT folder)
    if(NOT Python_EXECUTABLE)
      find_package(Python QUIET COMPONENTS Interpreter)
    endif()
    if(Python_EXECUTABLE)
      cmake_language(CALL ${from_pypi})
    endif()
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
  "Install libxxhash-dev or your system's equivalent, or let pip reach a package index.")

add_library(tightkv_header_libraries INTERFACE)
target_include_directories(tightkv_header_libraries SYSTEM INTERFACE ${header_links})
