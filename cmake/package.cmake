# The library as others get it: its exported symbols, its CMake package and its pkg-config file.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set_source_files_properties(src/c_api/library.cpp PROPERTIES
  COMPILE_DEFINITIONS TIGHTKV_VERSION="${PROJECT_VERSION}")
set_target_properties(tightkv PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  DEFINE_SYMBOL "")
if(BUILD_SHARED_LIBS AND NOT APPLE)
  target_link_options(tightkv PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map
    LINKER:--gc-sections)
  set_property(TARGET tightkv APPEND PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)
endif()

option(TIGHTKV_INSTALL "Install the library, its headers and its packages" ${PROJECT_IS_TOP_LEVEL})
if(NOT TIGHTKV_INSTALL)
  return()
endif()

install(TARGETS tightkv EXPORT tightkv-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/tightkv TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tightkv)
install(EXPORT tightkv-targets NAMESPACE tightkv:: DESTINATION ${package_dir})
configure_package_config_file(cmake/tightkv-config.cmake.in tightkv-config.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(tightkv-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES
  ${PROJECT_BINARY_DIR}/tightkv-config.cmake ${PROJECT_BINARY_DIR}/tightkv-config-version.cmake
  DESTINATION ${package_dir})

# A C program that links the static library must also link what C++ and OpenMP bring.
set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
if(TIGHTKV_OPENMP)
  list(APPEND runtime ${OpenMP_CXX_LIB_NAMES})
endif()
if(TIGHTKV_SQLITE)
  list(PREPEND runtime sqlite3)
endif()
list(REMOVE_DUPLICATES runtime)
list(TRANSFORM runtime PREPEND -l)
list(JOIN runtime " " runtime)
if(NOT BUILD_SHARED_LIBS)
  set(pc_runtime " ${runtime} -pthread")
endif()
# Paths are relative to the file itself, so that the installed tree can move.
file(RELATIVE_PATH pc_includedir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tightkv.pc.in tightkv.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tightkv.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
