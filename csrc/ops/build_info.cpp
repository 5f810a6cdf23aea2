#include <cuda_runtime_api.h>
#include <cutlass/version.h>

#include <string>

// What this library was built with, as JSON.
extern "C" __attribute__((visibility("default"))) const char* fp8blk_build_info() {
  using std::to_string;
  static const std::string info = [] {
    std::string archs;
    for (const char c : std::string(FP8BLK_CUDA_ARCHS))
      archs += c == ',' ? std::string(R"(", ")") : std::string(1, c);
    return R"({"cuda_version": ")" + to_string(CUDART_VERSION / 1000) + "." +
           to_string(CUDART_VERSION % 1000 / 10) + R"(", "cuda_archs": [")" + archs +
           R"("], "cutlass_version": ")" + to_string(CUTLASS_MAJOR) + "." + to_string(CUTLASS_MINOR) + "." +
           to_string(CUTLASS_PATCH) + R"("})";
  }();
  return info.c_str();
}
