#include "ops/options.h"

#include <atomic>

#include "ops/conditions.h"

namespace fp8blk::ops {
namespace {

constexpr int64_t kBackendBits = 0xF, kBatchInvariantBit = 0x10, kNumSmsBits = 0xFFFF00;

// A thread's is -1 outside every config block, where the process's, from FP8BLK_BACKEND, holds.
thread_local int64_t thread_word = -1;
std::atomic<int64_t> process_word = 0;

}  // namespace

Options Options::from_word(int64_t word) {
  if (word == -1) word = thread_word;
  if (word == -1) word = process_word.load(std::memory_order_relaxed);
  require((word & ~(kBackendBits | kBatchInvariantBit | kNumSmsBits)) == 0);
  require((word & kBackendBits) <= int(Backend::kReference));
  return {Backend(word & kBackendBits), (word & kBatchInvariantBit) != 0, int(word >> 8)};
}

Backend ambient_backend_for_quantizers() {
  const Backend backend = Options::from_word(-1).backend;
  return backend == Backend::kDeepGemm || backend == Backend::kFlashInfer ? Backend::kAuto : backend;
}

}  // namespace fp8blk::ops

extern "C" __attribute__((visibility("default"))) void fp8blk_set_options(int64_t word) {
  fp8blk::ops::thread_word = word;
}

extern "C" __attribute__((visibility("default"))) void fp8blk_set_default_options(int64_t word) {
  fp8blk::ops::process_word = word;
}
