# The Python module fp8blk_host, through which the tests check kernel choice and tile scheduling without a GPU.

execute_process(
  COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB host_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp csrc/gemm/*.cpp)
pybind11_add_module(fp8blk_host NO_EXTRAS ${host_sources})
target_include_directories(fp8blk_host PRIVATE csrc)
