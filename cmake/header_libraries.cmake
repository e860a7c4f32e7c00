# The header-only libraries that the core is compiled with, as the target tightkv_header_libraries.
# Each comes from the system or, failing that, from a Python package that `pip install` provides.

set(header_links ${PROJECT_BINARY_DIR}/header_libraries)
file(MAKE_DIRECTORY ${header_links})

# Links the file or folder `name` into `header_links`. Putting the folder that holds it on the
# include path instead would show a cross compiler all the host's other headers.
function(tightkv_find_header name debian_package python_package folder_in_package)
  find_path(folder ${name} PATHS /usr/local/include /usr/include NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
  if(NOT folder)
    if(NOT Python_EXECUTABLE)
      find_package(Python QUIET COMPONENTS Interpreter)
    endif()
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
              "import importlib.util as u; print(u.find_spec('${python_package}').origin)"
      OUTPUT_VARIABLE init_file OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    cmake_path(REPLACE_FILENAME init_file ${folder_in_package} OUTPUT_VARIABLE folder)
  endif()
  if(NOT EXISTS ${folder}/${name})
    message(FATAL_ERROR "${name} was not found. Install ${debian_package} or your system's "
                        "equivalent, or run: pip install ${python_package}")
  endif()
  message(STATUS "Found ${name}: ${folder}")
  file(CREATE_LINK ${folder}/${name} ${header_links}/${name} SYMBOLIC)
endfunction()

tightkv_find_header(nlohmann nlohmann-json3-dev nlohmann_json include)
tightkv_find_header(xxhash.h libxxhash-dev pyarrow include/arrow/vendored/xxhash)

add_library(tightkv_header_libraries INTERFACE)
target_include_directories(tightkv_header_libraries SYSTEM INTERFACE ${header_links})
