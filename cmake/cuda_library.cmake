# libfp8blk.so, and the tuning program that shares its kernels.

include(cmake/cuda_archs.cmake)
include(cmake/cuda_language.cmake)

set(FP8BLK_CUDA_ARCHS "" CACHE STRING "GPU architectures; empty for all that have kernels")
fp8blk_parse_cuda_archs("${FP8BLK_CUDA_ARCHS}" "${CMAKE_CUDA_COMPILER_VERSION}" archs)

fp8blk_link_python_package(torch torch torch_root)

# Sets `result` to the files matching the patterns. A file under a folder such as sm90/ is compiled for that
# architecture alone. When that is not selected, stubs/sm90.cpp takes their place. Any other file, and
# a planner, is compiled for all that are.
function(fp8blk_glob_sources result)
  file(GLOB_RECURSE sources RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS ${ARGN})
  set(kept "")
  foreach(source IN LISTS sources)
    set(source_archs ${archs})
    if(NOT source MATCHES "/plan/" AND source MATCHES "/sm([0-9]+)/")
      list(FILTER source_archs INCLUDE REGEX "^${CMAKE_MATCH_1}[af]$")
    elseif(source MATCHES "/stubs/sm([0-9]+)")
      if("${CMAKE_MATCH_1}a" IN_LIST archs OR "${CMAKE_MATCH_1}f" IN_LIST archs)
        continue()
      endif()
    endif()
    if(source_archs)
      list(APPEND kept "${source}")
    endif()
    if(source MATCHES "\\.cu$")
      list(TRANSFORM source_archs REPLACE "(.+)" "--generate-code=arch=compute_\\1,code=sm_\\1")
      set_source_files_properties("${source}" PROPERTIES COMPILE_OPTIONS "${source_archs}")
    endif()
  endforeach()
  set(${result} "${kept}" PARENT_SCOPE)
endfunction()

fp8blk_glob_sources(op_sources csrc/ops/*.cpp)
fp8blk_glob_sources(cutlass_backend_sources csrc/sm90/cutlass_gemm/*.cu csrc/sm90/cutlass_gemm/*.cpp
                    csrc/sm100/*.cu csrc/sm100/*.cpp)
fp8blk_glob_sources(kernel_sources csrc/*.cpp csrc/*.cu)
list(FILTER kernel_sources EXCLUDE REGEX "^csrc/bindings/")
list(REMOVE_ITEM kernel_sources ${op_sources} ${cutlass_backend_sources})

add_library(fp8blk_kernels OBJECT ${kernel_sources})
target_link_libraries(fp8blk_kernels PUBLIC fp8blk_torch_free)

# CUTLASS's stock kernels, which the tuning program does not wait for.
add_library(fp8blk_cutlass_backend OBJECT ${cutlass_backend_sources})
target_link_libraries(fp8blk_cutlass_backend PUBLIC fp8blk_torch_free)

add_library(fp8blk SHARED ${op_sources})
list(JOIN archs "," arch_text)
target_compile_definitions(fp8blk PRIVATE
  TORCH_TARGET_VERSION=0x020a000000000000  # 2.10: the headers then offer nothing newer
  FP8BLK_CUDA_ARCHS="${arch_text}")
target_include_directories(fp8blk SYSTEM PRIVATE "${torch_root}/include")
# No run path: `import torch` has loaded libtorch_cpu.so before this library is opened.
target_link_libraries(fp8blk PRIVATE fp8blk_kernels fp8blk_cutlass_backend "${torch_root}/lib/libtorch_cpu.so")
target_link_options(fp8blk PRIVATE
  "LINKER:--no-undefined,--as-needed" "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
install(TARGETS fp8blk LIBRARY DESTINATION .)

fp8blk_glob_sources(sweep_sources benchmarks/tuning/*.cu)
if(sweep_sources AND "90a" IN_LIST archs)  # a source distribution has none, and it tunes only sm90
  add_executable(fp8blk_sweep EXCLUDE_FROM_ALL ${sweep_sources})
  target_link_libraries(fp8blk_sweep PRIVATE fp8blk_kernels)
else()
  add_custom_target(fp8blk_sweep COMMAND "${CMAKE_COMMAND}" -E echo "This build has no sm90 kernels to tune")
endif()
