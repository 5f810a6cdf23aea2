#include "ops/self_check.h"

#include <atomic>
#include <cstdlib>
#include <string>

#include "common/cuda_error.h"
#include "common/per_device.h"
#include "ops/ask_python.h"
#include "ops/out_of_memory.h"

namespace fp8blk::ops {
namespace {

thread_local bool is_checking = false;

bool is_asked_for() {
  const char* value = std::getenv("FP8BLK_SELF_CHECK");
  return value != nullptr && std::string_view(value) == "1";
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check_cuda(cudaStreamIsCapturing(stream, &status), "asking whether a graph is being captured");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

// No lock is held while Python runs, or two threads could wait for each other. Both then check.
void require_self_check(Call& call) {
  static const bool everywhere = is_asked_for();
  static std::atomic<bool> has_passed[kMaxDevices];
  if (call.architecture() == 90 && !everywhere) return;
  if (has_passed[call.device()] || is_checking || is_capturing(call.stream())) return;
  const std::string fault = ask_python("fp8blk::_why_untrusted", call.device());
  if (fault.starts_with(kOutOfMemoryWords)) throw OutOfMemory(fault);
  if (!fault.empty()) throw std::runtime_error(fault);
  has_passed[call.device()] = true;
}

}  // namespace fp8blk::ops

// The check's own calls must pass.
extern "C" __attribute__((visibility("default"))) void fp8blk_set_checking(bool is_checking) {
  fp8blk::ops::is_checking = is_checking;
}
