# Enables nvcc, and defines the target fp8blk_torch_free: what every source may include, which is all but torch.

include_guard()
include(cmake/python_package.cmake)

set(CMAKE_CUDA_ARCHITECTURES OFF)  # chosen for each file
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=--warn-on-spills>")

include(third_party/cutlass/cutlass.cmake)

add_library(fp8blk_torch_free INTERFACE)
target_include_directories(fp8blk_torch_free INTERFACE csrc)
target_include_directories(fp8blk_torch_free SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(fp8blk_torch_free INTERFACE cutlass_headers ${CMAKE_DL_LIBS})
