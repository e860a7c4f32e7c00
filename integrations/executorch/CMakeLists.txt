# A kernel library for ExecuTorch's runtime, built against the headers and libraries of its wheel.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import executorch; print(executorch.__path__[0])"
  OUTPUT_VARIABLE executorch_package OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(executorch REQUIRED CONFIG PATHS ${executorch_package}/share/cmake NO_DEFAULT_PATH)

add_library(tightkv_executorch SHARED attend.cpp layers.cpp)
target_include_directories(tightkv_executorch SYSTEM PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
target_compile_definitions(tightkv_executorch PRIVATE ${EXECUTORCH_COMPILE_DEFINITIONS})
# Not EXECUTORCH_LIBRARIES, which would bring every backend and kernel along.
foreach(name executorch executorch_threadpool)
  find_library(${name}_library ${name} PATHS ${EXECUTORCH_RUNTIME_LIBRARY_DIR} NO_DEFAULT_PATH REQUIRED)
  target_link_libraries(tightkv_executorch PRIVATE ${${name}_library})
endforeach()
target_link_libraries(tightkv_executorch PRIVATE tightkv)
tightkv_warnings(tightkv_executorch)
if(TIGHTKV_INSTALL)
  install(TARGETS tightkv_executorch)
endif()
