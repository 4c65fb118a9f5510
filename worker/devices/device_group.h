#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "common/codec/staging_arrays.h"
#include "worker/collective/collective.h"
#include "worker/devices/device_choice.h"
#include "worker/devices/gpu_runtime.h"
#include "worker/devices/staging_area.h"

namespace gradsum {

// One device's handle on the devices of its worker. All of them must make the same calls in the
// same order, with or without samples. One thread at a time. Methods throw as LibTorch does.
class DeviceGroup : public StagingArea {
 public:
  // kNothing is for an attempt that has failed, and allocates no memory.
  enum class Payload : uint8_t { kGradient, kWeights, kNothing };

  // This device's flat gradient, free to be overwritten. Call it once per attempt. With `stays`,
  // the sum goes to every device of the group, and not to the shards.
  virtual at::Tensor BeginGradient(bool stays) = 0;

  virtual bool HasOtherDevices() const = 0;
  // Whether Contribute and Stage, or any later use of the device, may block until the other
  // devices have made the same call. They must then not be waiting for this device in an exchange.
  bool MayWaitForOtherDevices() const { return collective() != nullptr; }
  // Null unless the group has several GPUs.
  virtual Collective* collective() const { return nullptr; }

  // Hands over a bucket of the gradient. Buckets go in order. If the call throws, repeat the
  // bucket.
  virtual void Contribute(int /*bucket*/, Payload /*payload*/) {}

  // Gives `load` the staged weights, flat and on this device, for the length of the call.
  virtual void LoadWeights(const std::function<void(const at::Tensor&)>& load) = 0;

  // Returns the sum that was pulled, or else the one that stayed, flat and the caller's to change
  // until the next BeginGradient. Every device must have contributed all of its buckets.
  virtual at::Tensor LoadSum(bool pulled) = 0;
};

struct GroupSpec {
  // The length of the flat array, in floats.
  int64_t size = 0;
  Format wire = Format::kFloat32;
  std::vector<Extent> buckets;
  int rank = 0;
  int devices = 1;
  // The first device's Backend::MakeRendezvous.
  std::string rendezvous;
  // As in v1::Partition.
  bool sums_only = false;
  bool holds_doubles = false;

  at::ScalarType type() const { return holds_doubles ? at::kDouble : at::kFloat; }
};

// One kind of device.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual c10::Device device() const = 0;

  virtual DeviceMemory ReadMemory() const = 0;
  // The same text for devices that round alike.
  virtual std::string Kind() const = 0;

  // What several devices need to find each other. Valid for as long as this object lives.
  virtual std::string MakeRendezvous() = 0;

  // A group whose staging area is in host memory.
  virtual std::shared_ptr<DeviceGroup> Join(const GroupSpec& spec) = 0;
};

// For `devices[rank]`, which becomes the calling thread's current device.
std::unique_ptr<Backend> OpenBackend(const Devices& devices, int rank);

// A group whose staging area is `arrays`, shared by all its devices, with a gradient for each.
std::shared_ptr<DeviceGroup> MakePlainGroup(StagingArrays arrays, const GroupSpec& spec = {});

}  // namespace gradsum
