find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
# A wheel for Python 3.12 or later serves every later one too.
if(SKBUILD_SABI_COMPONENT)
  set(stable_abi STABLE_ABI)
endif()
nanobind_add_module(_core ${stable_abi} NB_SUPPRESS_WARNINGS ${binding_sources})
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE tightkv)
tightkv_warnings(_core)
install(TARGETS _core LIBRARY DESTINATION tightkv COMPONENT python)

# auditwheel would rename its copy, and two OpenMPs in a process take the cores from each other. Under
# its own name, torch and tightkv share whichever is loaded first.
option(TIGHTKV_BUNDLE_OPENMP "Put libgomp beside the extension, for a wheel that others will use" OFF)
if(TIGHTKV_BUNDLE_OPENMP AND OpenMP_gomp_LIBRARY)
  tightkv_find_libgomp(libgomp)
  install(PROGRAMS ${libgomp} DESTINATION tightkv RENAME libgomp.so.1 COMPONENT python)
  set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)
endif()

# All that `cmake --install --component python` needs.
add_custom_target(python_package DEPENDS _core $<TARGET_NAME_IF_EXISTS:ggml-tightkv>)
