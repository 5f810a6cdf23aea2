// Registers a C++ function as an op's CUDA kernel.
//
// The function only borrows its arguments from the dispatcher's stack. So when one of its conditions fails,
// the stack is still whole, and goes to the Python op `_refusal_<name>`, which says what is wrong in the
// words that CPU and fake tensors get.
#pragma once

#include <torch/csrc/stable/library.h>

#include <array>
#include <bit>
#include <string_view>
#include <tuple>

#include "ops/call.h"

namespace fp8blk::ops {

// read() leaves the value on the stack; drop() frees it.
template <class T>
struct Argument {
  static T read(StableIValue value, Call&) { return torch::stable::detail::to<T>(value); }
  static void drop(StableIValue) {}
};

template <>
struct Argument<Tensor> {
  static Tensor read(StableIValue value, Call& call) {
    Tensor tensor = Tensor::borrow(std::bit_cast<AtenTensorHandle>(value));
    call.meet(tensor);
    return tensor;
  }
  static void drop(StableIValue value) {
    aoti_torch_delete_tensor_object(std::bit_cast<AtenTensorHandle>(value));
  }
};

template <>
struct Argument<std::string_view> {
  static std::string_view read(StableIValue value) {
    const char* text = nullptr;
    check_torch(torch_string_c_str(std::bit_cast<StringHandle>(value), &text), "reading a string");
    return text;
  }
  static std::string_view read(StableIValue value, Call&) { return read(value); }
  static void drop(StableIValue value) { torch_delete_string(std::bit_cast<StringHandle>(value)); }
};

template <>
struct Argument<BlockSize> {
  static BlockSize read(StableIValue value, Call&) {
    const auto list = std::bit_cast<StableListHandle>(value);
    size_t length = 0;
    check_torch(torch_list_size(list, &length), "reading a list");
    require(length == 2);
    StableIValue rows = 0, columns = 0;
    check_torch(torch_list_get_item(list, 0, &rows) | torch_list_get_item(list, 1, &columns),
                "reading a list");
    return {BlockSide(rows), BlockSide(columns)};
  }
  static void drop(StableIValue value) { torch_delete_list(std::bit_cast<StableListHandle>(value)); }
};

template <>
struct Argument<BlockSide> {
  static BlockSide read(StableIValue value, Call&) { return BlockSide(value); }
  static void drop(StableIValue) {}
};

template <>
struct Argument<Options> {
  static Options read(StableIValue value, Call&) { return Options::from_word(value); }
  static void drop(StableIValue) {}
};

template <class T>
struct Argument<std::optional<T>> {
  static std::optional<T> read(StableIValue value, Call& call) {
    if (value == 0) return std::nullopt;
    return Argument<T>::read(*std::bit_cast<StableIValue*>(value), call);
  }
  static void drop(StableIValue value) {
    if (value == 0) return;
    const std::unique_ptr<StableIValue> held(std::bit_cast<StableIValue*>(value));
    Argument<T>::drop(*held);
  }
};

inline void put_results(StableIValue* stack, Tensor result) {
  *stack = std::bit_cast<StableIValue>(result.release());
}

template <size_t kCount>
void put_results(StableIValue* stack, std::array<Tensor, kCount> results) {
  for (Tensor& result : results) put_results(stack++, std::move(result));
}

// Consumes the stack.
[[noreturn]] inline void throw_refusal(const char* name, StableIValue* stack) {
  const std::string op = std::string("fp8blk::_refusal_") + name;
  std::string message;
  if (torch_call_dispatcher(op.c_str(), "", stack, TORCH_ABI_VERSION) == AOTI_TORCH_SUCCESS) {
    message = Argument<std::string_view>::read(stack[0]);
    Argument<std::string_view>::drop(stack[0]);
  }
  if (message.empty()) {
    message = std::string("fp8blk.") + name +
              ": the CUDA kernel refused arguments in which Python found no fault; please report this call";
  }
  throw std::runtime_error(message);
}

template <class Result, class... Parameters>
void call_boxed(const char* name, Result (*function)(Call&, Parameters...), StableIValue* stack) {
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    const auto drop_arguments = [&] { (Argument<std::decay_t<Parameters>>::drop(stack[kIndices]), ...); };
    try {
      Call call;
      Result result = function(call, Argument<std::decay_t<Parameters>>::read(stack[kIndices], call)...);
      drop_arguments();
      put_results(stack, std::move(result));
    } catch (const Refused&) {
      throw_refusal(name, stack);
    } catch (const std::exception& error) {
      drop_arguments();
      throw std::runtime_error(std::string("fp8blk.") + name + ": " + error.what());
    }
  }(std::index_sequence_for<Parameters...>{});
}

}  // namespace fp8blk::ops

// The function has the op's name, and takes a Call and then the schema's arguments.
#define FP8BLK_IMPLEMENT(library, name) \
  library.impl(                         \
      #name, [](StableIValue* stack, uint64_t, uint64_t) { ::fp8blk::ops::call_boxed(#name, name, stack); })
