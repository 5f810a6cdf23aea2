cmake_minimum_required(VERSION 3.26)

set(CMAKE_BUILD_TYPE Release CACHE STRING "Release is -O3 without fast math")
project(fp8blk LANGUAGES CXX)

option(FP8BLK_CUDA_LIBRARY "Build libfp8blk.so (needs nvcc, torch and CUTLASS)" ON)
option(FP8BLK_HOST_MODULE "Build the tests' modules fp8blk_host and fp8blk_sm100 (needs pybind11)" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

find_program(CCACHE ccache)
if(CCACHE)
  # With a base folder ccache compares relative paths, so that checkouts share their results.
  set(launcher "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${CCACHE}")
  set(CMAKE_CXX_COMPILER_LAUNCHER ${launcher})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${launcher})
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

if(FP8BLK_CUDA_LIBRARY)
  include(cmake/cuda_library.cmake)
endif()
if(FP8BLK_HOST_MODULE)
  include(cmake/host_module.cmake)
endif()
