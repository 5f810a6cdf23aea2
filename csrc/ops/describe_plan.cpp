#include <array>
#include <exception>
#include <string>

#include "ops/product.h"
#include "ops/product_mxfp8.h"
#include "ops/product_sm100.h"
#include "sm90/fp8_gemm/gemm.h"

// The kernel that `gemm`, or with `quantize` `linear`, gets under the ambient config. A device of -1 stands
// for an H100. Blocks of (1, 32) are MXFP8's, with UE8M0 scales.
extern "C" __attribute__((visibility("default"))) const char* fp8blk_describe_plan(int m, int n, int k,
                                                                                   int block_n, int block_k,
                                                                                   int quantize, int device) {
  using namespace fp8blk;
  thread_local std::string text;
  try {
    const ops::Options options = ops::Options::from_word(-1);
    const ops::BlockSize block{ops::BlockSide(block_n), ops::BlockSide(block_k)};
    const GemmShape shape =
        ops::product_shape(Routing::kDense, m, std::array<int64_t, 2>{n, k}, block, options.backend);
    if (m <= 0 || n <= 0 || k <= 0) return "none: the product is empty";
    ops::Call call(device);
    if (device >= 0 && call.architecture() == 100)
      return (text = ops::describe_on_sm100(call, shape, options)).c_str();
    if (options.backend == ops::Backend::kCutlass)
      return "CUTLASS's stock blockwise GEMM: tiles of 128 tokens x 128 weights";
    const Capacity& capacity = device >= 0 ? call.capacity() : kH100Capacity;
    if (block_n == 1 && block_k == sm90::mxfp8::kGroup) {
      const sm90::mxfp8::Request request{shape, quantize != 0, options.batch_invariant, options.num_sms};
      using sm90::mxfp8::Planner;
      return (text = Planner::describe(Planner::choose(request, capacity))).c_str();
    }
    const sm90::fp8::Request request{shape, 1, m, quantize != 0, options.batch_invariant, options.num_sms};
    using sm90::fp8::Planner;
    text = Planner::describe(Planner::choose(request, capacity));
  } catch (const ops::Refused&) {
    text = "none: each side of block_size must be positive or -1";
  } catch (const std::exception& error) {
    text = std::string("none: ") + error.what();
  }
  return text.c_str();
}
