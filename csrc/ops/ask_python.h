// The questions that the library puts to python/fp8blk/_ops/questions.py.
#pragma once

#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/version.h>

#include <bit>
#include <string>

#include "ops/tensor.h"

namespace fp8blk::ops {

// Calls an op that takes integers and gives a string.
template <class... Integers>
std::string ask_python(const char* op, Integers... arguments) {
  StableIValue stack[] = {StableIValue(arguments)...};
  check_torch(torch_call_dispatcher(op, "", stack, TORCH_ABI_VERSION), op);
  const auto handle = std::bit_cast<StringHandle>(stack[0]);
  const char* text = nullptr;
  check_torch(torch_string_c_str(handle, &text), "reading a string");
  const std::string answer = text;
  torch_delete_string(handle);
  return answer;
}

}  // namespace fp8blk::ops
