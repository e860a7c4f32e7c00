# Links the plugin into an unmodified llama.cpp, for programs that load no libraries. Configure
# llama.cpp with -DCMAKE_PROJECT_llama.cpp_INCLUDE=<this file>, or include() this file in the
# CMakeLists.txt that adds llama.cpp.
include_guard(GLOBAL)

function(tightkv_add_for_llama_cpp)
  set(TIGHTKV_LINKED_INTO_LLAMA_CPP ON)
  set(CMAKE_UNITY_BUILD ON)
  cmake_path(GET CMAKE_CURRENT_FUNCTION_LIST_DIR PARENT_PATH source)
  add_subdirectory(${source} tightkv EXCLUDE_FROM_ALL)
endfunction()

tightkv_add_for_llama_cpp()
# llama.cpp's targets may not exist yet.
cmake_language(DEFER CALL tightkv_link_into_llama_cpp)
