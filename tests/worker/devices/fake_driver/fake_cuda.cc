// A libcuda.so.1 that numbers the GPUs in FAKE_GPUS as CUDA does. It has no way to make a context.

#include <algorithm>
#include <string_view>

#include "tests/worker/devices/fake_driver/fake_gpus.h"
#include "worker/devices/driver_api.h"

namespace gradsum::test {
namespace {

constexpr int kNotInitialized = 3;
constexpr int kNoDevice = 100;
constexpr int kInvalidDevice = 101;

std::vector<FakeGpu> visible;

std::vector<FakeGpu> VisibleGpus() {
  std::vector<FakeGpu> all = ReadFakeGpus();
  // By default the fastest is first. Here that is the last on the bus.
  const char* order = std::getenv("CUDA_DEVICE_ORDER");
  if (order == nullptr || std::string_view(order) != "PCI_BUS_ID") std::ranges::reverse(all);
  const char* setting = std::getenv("CUDA_VISIBLE_DEVICES");
  if (setting == nullptr) return all;
  std::vector<FakeGpu> chosen;
  std::istringstream words(setting);
  for (std::string word; std::getline(words, word, ',');) {
    for (size_t i = 0; i < all.size(); ++i) {
      if (word == std::to_string(i) || all[i].uuid.starts_with(word)) chosen.push_back(all[i]);
    }
  }
  return chosen;
}

}  // namespace

extern "C" int cuInit(unsigned /*flags*/) {
  visible = VisibleGpus();
  return visible.empty() ? kNoDevice : driver::kSuccess;
}

extern "C" int cuDeviceGet(int* device, int ordinal) {
  if (visible.empty()) return kNotInitialized;
  *device = ordinal;
  return ordinal < std::ssize(visible) ? driver::kSuccess : kInvalidDevice;
}

extern "C" int cuDeviceGetUuid_v2(driver::CudaUuid* uuid, int device) {
  std::string digits = visible.at(device).uuid.substr(4);
  std::erase(digits, '-');
  for (size_t i = 0; i < sizeof(uuid->bytes); ++i) {
    uuid->bytes[i] = std::stoi(digits.substr(2 * i, 2), nullptr, 16);
  }
  return driver::kSuccess;
}

}  // namespace gradsum::test
