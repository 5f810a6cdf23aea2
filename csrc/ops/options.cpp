#include "ops/options.h"

#include "ops/conditions.h"

namespace fp8blk::ops {
namespace {

constexpr int64_t kBackendBits = 0xF, kBatchInvariantBit = 0x10, kNumSmsBits = 0xFFFF00;

thread_local int64_t ambient_word = 0;

}  // namespace

Options Options::from_word(int64_t word) {
  if (word == -1) word = ambient_word;
  require((word & ~(kBackendBits | kBatchInvariantBit | kNumSmsBits)) == 0);
  require((word & kBackendBits) <= int(Backend::kCutlass));
  return {Backend(word & kBackendBits), (word & kBatchInvariantBit) != 0, int(word >> 8)};
}

}  // namespace fp8blk::ops

extern "C" __attribute__((visibility("default"))) void fp8blk_set_options(int64_t word) {
  fp8blk::ops::ambient_word = word;
}
