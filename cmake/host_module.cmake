# The Python modules through which the tests check the host-side C++ without a GPU: fp8blk_host for sm90's kernel
# choice and tile scheduling, and where there is an nvcc, fp8blk_sm100 for the arguments of the sm100 kernels.

execute_process(
  COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB host_sources CONFIGURE_DEPENDS csrc/sm90/*/plan/*.cpp)
pybind11_add_module(fp8blk_host NO_EXTRAS csrc/bindings/host_module.cpp ${host_sources})
target_include_directories(fp8blk_host PRIVATE csrc)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  include(cmake/cuda_language.cmake)
  pybind11_add_module(fp8blk_sm100 NO_EXTRAS
    csrc/bindings/sm100_module.cpp csrc/bindings/sm100_rehearsal.cu csrc/sm100/plan.cpp)
  target_link_libraries(fp8blk_sm100 PRIVATE fp8blk_torch_free)
endif()
