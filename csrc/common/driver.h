// The CUDA driver's own functions. They are looked up at run time, so that the library loads without a
// driver.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace fp8blk {

// Null if there is no driver, or it is older than the function.
inline void* find_in_driver(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver != nullptr ? dlsym(driver, name) : nullptr;
}

inline void* require_of_driver(const char* name) {
  if (void* function = find_in_driver(name)) return function;
  throw std::runtime_error(std::string("the CUDA driver has no ") + name + "; update it");
}

inline void check_driver(CUresult status, const char* doing) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error("CUDA driver error " + std::to_string(status) + " while " + doing);
}

}  // namespace fp8blk

// cuda.h renames some functions by macros, which must be expanded before the name is quoted.
#define FP8BLK_QUOTED(name) #name
#define FP8BLK_DRIVER(name)                                                         \
  ([] {                                                                             \
    static void* const function = ::fp8blk::require_of_driver(FP8BLK_QUOTED(name)); \
    return reinterpret_cast<decltype(&name)>(function);                             \
  }())
