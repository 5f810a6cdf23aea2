// Running out of GPU memory must reach Python as torch.OutOfMemoryError, which loops that search for a batch
// size catch.
#pragma once

#include <stdexcept>

namespace fp8blk::ops {

// How torch's message begins. Python's answers come as text, and are told apart by this.
constexpr const char* kOutOfMemoryWords = "CUDA out of memory";

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws torch's own exception for it.
[[noreturn]] void throw_as_torch_does(const OutOfMemory& error);

}  // namespace fp8blk::ops
