if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80)  # With its PTX, which later GPUs compile.
endif()
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

add_library(tightkv_cuda STATIC reshape_and_cache_flash.cu)
add_library(tightkv::cuda ALIAS tightkv_cuda)
target_include_directories(tightkv_cuda PUBLIC include PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tightkv_cuda PUBLIC tightkv CUDA::cudart_static)
# The device calls the same constexpr conversions as the host. The standard is named here because
# CMake before 3.25.2 does not know that nvcc has it.
target_compile_options(tightkv_cuda PRIVATE -std=c++20 --expt-relaxed-constexpr
  $<$<BOOL:${TIGHTKV_WERROR}>:-Werror=all-warnings>)
set_target_properties(tightkv_cuda PROPERTIES CUDA_STANDARD_REQUIRED OFF)

if(TIGHTKV_TESTS)
  find_package(GTest REQUIRED)
  add_executable(tightkv_cuda_tests gpu_test.cpp)
  target_include_directories(tightkv_cuda_tests PRIVATE .. ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests/cpp)
  target_link_libraries(tightkv_cuda_tests PRIVATE tightkv_cuda GTest::gtest_main)
  target_link_options(tightkv_cuda_tests PRIVATE LINKER:--wrap=cudaLaunchKernel)
  tightkv_warnings(tightkv_cuda_tests)
  add_test(NAME tightkv_cuda_tests COMMAND tightkv_cuda_tests)
endif()
