// Registers a C++ function as an op's CUDA kernel.
//
// The function only borrows its arguments from the dispatcher's stack, which therefore can still go to
// Python:
// - to the op `_refusal_<name>` when a condition fails. It says what is wrong, in the words that CPU and fake
//   tensors get.
// - to the op `_backend_<name>` when another backend is named, or when this library cannot do the call.
#pragma once

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string_view>
#include <tuple>

#include "ops/call.h"
#include "ops/out_of_memory.h"
#include "ops/self_check.h"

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

template <class Result>
constexpr size_t kResultCount = std::is_void_v<Result> ? 0 : 1;
template <size_t kCount>
constexpr size_t kResultCount<std::array<Tensor, kCount>> = kCount;

// Consumes the stack's arguments, and leaves the results there. The ABI would swallow an exception's text, so
// the Python op returns either an error message or, after it, the results. They are all optional tensors, the
// message one of bytes: torch_call_dispatcher mixes up results of different types.
template <size_t kArguments, size_t kResults>
void run_in_python(const char* name, StableIValue* stack) {
  StableIValue values[std::max(kArguments, 1 + kResults)];
  std::copy_n(stack, kArguments, values);
  const std::string op = std::string("fp8blk::_backend_") + name;
  if (torch_call_dispatcher(op.c_str(), "", values, TORCH_ABI_VERSION) != AOTI_TORCH_SUCCESS)
    throw std::runtime_error(std::string("fp8blk.") + name + ": the call into its backend was interrupted");
  if (values[0] != 0) {
    const Tensor text =
        Tensor::borrow(std::bit_cast<AtenTensorHandle>(*std::bit_cast<StableIValue*>(values[0])));
    const std::string message(text.view()->data, text.numel());
    Argument<std::optional<Tensor>>::drop(values[0]);
    if (message.starts_with(kOutOfMemoryWords)) throw_as_torch_does(OutOfMemory(message));
    throw std::runtime_error(message);
  }
  for (size_t i = 0; i != kResults; ++i)
    stack[i] = *std::unique_ptr<StableIValue>(std::bit_cast<StableIValue*>(values[1 + i]));
}

template <class... Arguments>
Backend backend_of(const std::tuple<Arguments...>& arguments) {
  if constexpr ((std::is_same_v<Arguments, Options> || ...)) return std::get<Options>(arguments).backend;
  return ambient_backend_for_quantizers();
}

template <class Result, class... Parameters>
void call_boxed(const char* name, Result (*function)(Call&, Parameters...), StableIValue* stack) {
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    const auto drop_arguments = [&] { (Argument<std::decay_t<Parameters>>::drop(stack[kIndices]), ...); };
    const auto fail = [&](const std::exception& error) {
      drop_arguments();
      throw std::runtime_error(std::string("fp8blk.") + name + ": " + error.what());
    };
    Backend backend = Backend::kAuto;
    try {
      Call call;
      std::tuple arguments{Argument<std::decay_t<Parameters>>::read(stack[kIndices], call)...};
      backend = backend_of(arguments);
      if (backend <= Backend::kCutlass && call.has_kernels()) {
        require_self_check(call);
        if constexpr (std::is_void_v<Result>) {
          function(call, std::get<kIndices>(arguments)...);
          drop_arguments();
        } else {
          Result result = function(call, std::get<kIndices>(arguments)...);
          drop_arguments();
          put_results(stack, std::move(result));
        }
        return;
      }
    } catch (const Refused&) {
      throw_refusal(name, stack);
    } catch (const Unsupported& reason) {
      if (backend != Backend::kAuto) fail(reason);
    } catch (const OutOfMemory& error) {
      drop_arguments();
      throw_as_torch_does(error);
    } catch (const std::exception& error) {
      fail(error);
    }
    run_in_python<sizeof...(Parameters), kResultCount<Result>>(name, stack);
  }(std::index_sequence_for<Parameters...>{});
}

}  // namespace fp8blk::ops

// The function has the op's name, and takes a Call and then the schema's arguments.
#define FP8BLK_IMPLEMENT(library, name) \
  library.impl(                         \
      #name, [](StableIValue* stack, uint64_t, uint64_t) { ::fp8blk::ops::call_boxed(#name, name, stack); })
