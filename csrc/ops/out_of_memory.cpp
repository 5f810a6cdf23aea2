#include "ops/out_of_memory.h"

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdint>
#include <string>
#include <typeinfo>

namespace fp8blk::ops {

// The stable ABI swallows torch's exception, and cannot throw one of its type. So one is made from two
// symbols that are looked up only now: a torch without them still loads the library, and gives the same words
// as a RuntimeError. c10::OutOfMemoryError adds nothing to c10::Error, whose layout we need not know.
void throw_as_torch_does(const OutOfMemory& error) {
  struct SourceLocation {
    const char *function, *file;
    uint32_t line;
  };
  constexpr size_t kRoom = 1024;  // several times a c10::Error
  void* torch = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  void* type = dlsym(torch, "_ZTIN3c1016OutOfMemoryErrorE");
  void* construct = dlsym(
      torch, "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE");
  if (type == nullptr || construct == nullptr) throw error;

  void* exception = abi::__cxa_allocate_exception(kRoom);
  reinterpret_cast<void (*)(void*, SourceLocation, std::string)>(construct)(
      exception, {__func__, __FILE__, __LINE__}, error.what());
  abi::__cxa_throw(exception, static_cast<std::type_info*>(type),
                   [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

}  // namespace fp8blk::ops
