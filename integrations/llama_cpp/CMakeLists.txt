# The plugin for llama.cpp. It builds without llama.cpp's headers, and links none of its libraries.

# What maps cells and masks to sequences knows nothing of ggml, and is tested on every system.
file(GLOB cells_sources CONFIGURE_DEPENDS cells/*.cpp)
add_library(tightkv_llama_cells OBJECT EXCLUDE_FROM_ALL ${cells_sources})
target_include_directories(tightkv_llama_cells PUBLIC .)
set_target_properties(tightkv_llama_cells PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
tightkv_internal(tightkv_llama_cells)

if(TIGHTKV_LINKED_INTO_LLAMA_CPP)
  add_subdirectory(linked)
endif()

include(CMakeDependentOption)
cmake_dependent_option(TIGHTKV_LLAMA_CPP "Build the plugin for llama.cpp" ${PROJECT_IS_TOP_LEVEL}
  "CMAKE_SYSTEM_NAME STREQUAL Linux OR CMAKE_SYSTEM_NAME STREQUAL Darwin OR MINGW;calls_system" OFF)
if(NOT TIGHTKV_LLAMA_CPP)
  return()
endif()

file(GLOB plugin_sources CONFIGURE_DEPENDS buffer/*.cpp graph/*.cpp plugin/*.cpp store/*.cpp)
if(MINGW)
  list(FILTER plugin_sources EXCLUDE REGEX "/interposed\\.cpp$")
endif()
set(libraries_source ${PROJECT_SOURCE_DIR}/src/system/${system_folder}/libraries.cpp)
if(APPLE)
  set(kind SHARED)  # dyld inserts no other kind.
else()
  set(kind MODULE)
endif()
add_library(ggml-tightkv ${kind}
  ${plugin_sources} host/host.cpp host/symbols.cpp ${libraries_source} ${executor_source}
  $<TARGET_OBJECTS:tightkv_core>)
set_source_files_properties(${libraries_source} ${executor_source}
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(ggml-tightkv PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/plugin/exports.map)
tightkv_internal(ggml-tightkv)
target_link_libraries(ggml-tightkv PRIVATE tightkv_llama_cells Threads::Threads ${CMAKE_DL_LIBS})
if(TIGHTKV_SQLITE)
  # The static library keeps the plugin one file, which loads on a machine without SQLite.
  find_library(TIGHTKV_PLUGIN_SQLITE NAMES libsqlite3.a sqlite3 REQUIRED)
  target_link_libraries(ggml-tightkv PRIVATE ${TIGHTKV_PLUGIN_SQLITE})
endif()
if(APPLE)
  # ggml looks for that suffix on a Mac too. The functions that are interposed are the host's.
  set_target_properties(ggml-tightkv PROPERTIES SUFFIX .so)
  target_link_options(ggml-tightkv PRIVATE
    LINKER:-dead_strip LINKER:-U,_ggml_backend_init_by_type,-U,_ggml_backend_dev_get_props)
  foreach(name ggml_backend_init ggml_backend_score tightkv_llama_plugin)
    target_link_options(ggml-tightkv PRIVATE LINKER:-exported_symbol,_${name})
  endforeach()
elseif(MINGW)
  # It brings its own C++ runtime, and so needs only what Windows has.
  set_target_properties(ggml-tightkv PROPERTIES PREFIX "")
  target_link_options(ggml-tightkv PRIVATE -static)
else()
  # ggml keeps pointers into the plugin, so it is never unloaded.
  target_link_options(ggml-tightkv PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/plugin/exports.map LINKER:--gc-sections LINKER:-z,nodelete)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Preloading the system's C++ library would hide a newer one that the program brings.
  # The unwinder must be the program's own, or an exception of ggml's could not pass through.
  tightkv_prefer_static_libstdcxx(ggml-tightkv)
endif()

if(TIGHTKV_INSTALL)
  install(TARGETS ggml-tightkv LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
if(TIGHTKV_PYTHON)
  install(TARGETS ggml-tightkv LIBRARY DESTINATION tightkv COMPONENT python)
  install(FILES tightkv.conf DESTINATION tightkv COMPONENT python)
endif()
