# The plugin as a part of llama.cpp's own library. See cmake/llama-cpp.cmake.

file(GLOB linked_sources CONFIGURE_DEPENDS ../buffer/*.cpp ../graph/*.cpp ../plugin/*.cpp ../store/*.cpp)
list(FILTER linked_sources EXCLUDE REGEX "/plugin/(drop_in|entry_points|interposed)\\.cpp$")
set(apart entry_points.cpp symbols.cpp ${executor_source}
  ${PROJECT_SOURCE_DIR}/src/system/${system_folder}/libraries.cpp)
add_library(tightkv_llama_linked OBJECT ${linked_sources} ../host/host.cpp ${apart})
set_source_files_properties(${apart} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(tightkv_llama_linked PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(tightkv_llama_linked PRIVATE ..)
tightkv_internal(tightkv_llama_linked)
set_property(GLOBAL PROPERTY TIGHTKV_LINKED_NEEDS ${CMAKE_DL_LIBS} $<$<BOOL:${TIGHTKV_SQLITE}>:${SQLite3_LIBRARIES}>)

function(tightkv_link_into_llama_cpp)
  if(NOT TARGET llama OR NOT TARGET ggml)
    message(FATAL_ERROR "${CMAKE_CURRENT_SOURCE_DIR} has no targets llama and ggml. Include "
      "tightkv's llama-cpp.cmake in the CMakeLists.txt that calls add_subdirectory(llama.cpp).")
  endif()
  target_link_libraries(tightkv_llama_linked PRIVATE ggml)
  target_include_directories(tightkv_llama_linked SYSTEM PRIVATE
    $<TARGET_PROPERTY:ggml,INTERFACE_INCLUDE_DIRECTORIES>)
  # The objects go into llama's own archive, so that whatever takes that file has the plugin.
  target_sources(llama PRIVATE $<TARGET_OBJECTS:tightkv_llama_linked>
    $<TARGET_OBJECTS:tightkv_llama_cells> $<TARGET_OBJECTS:tightkv_core>)
  get_property(needs GLOBAL PROPERTY TIGHTKV_LINKED_NEEDS)
  target_link_libraries(llama PRIVATE ${needs})
  target_compile_definitions(llama PRIVATE
    ggml_backend_init_by_type=tightkv_backend_init_by_type
    ggml_backend_dev_get_props=tightkv_backend_dev_get_props)
endfunction()
