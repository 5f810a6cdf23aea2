// What fp8blk.config sets. python/fp8blk/_config.py packs it into one word.
#pragma once

#include <cstdint>

namespace fp8blk::ops {

// Those after kCutlass are written in Python.
enum class Backend { kAuto, kNative, kCutlass, kTriton, kWeightOnly, kDeepGemm, kFlashInfer, kReference };

struct Options {
  Backend backend;
  bool batch_invariant;
  int num_sms;  // 0 is all

  // -1 stands for the calling thread's ambient word.
  static Options from_word(int64_t word);
};

// The backend of an op that takes no options. The peers have only products, so under them it is "auto".
Backend ambient_backend_for_quantizers();

}  // namespace fp8blk::ops
