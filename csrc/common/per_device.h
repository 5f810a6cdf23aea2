#pragma once

#include <mutex>

namespace fp8blk {

constexpr int kMaxDevices = 128;  // torch's device index is an int8

// A value that is made once for each device, by whichever thread first needs it.
template <class T>
class PerDevice {
 public:
  template <class Make>
  const T& get(int device, Make make) {
    std::call_once(made_[device], [&] { values_[device] = make(); });
    return values_[device];
  }

 private:
  std::once_flag made_[kMaxDevices];
  T values_[kMaxDevices];
};

}  // namespace fp8blk
