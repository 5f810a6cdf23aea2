// What fp8blk.config sets. python/fp8blk/_config.py packs it into one word.
#pragma once

#include <cstdint>

namespace fp8blk::ops {

enum class Backend { kAuto, kNative, kCutlass };

struct Options {
  Backend backend;
  bool batch_invariant;
  int num_sms;  // 0 is all

  // -1 stands for the calling thread's ambient word.
  static Options from_word(int64_t word);
};

}  // namespace fp8blk::ops
