#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace gradsum {

enum class Split : uint8_t { kTrain, kEval };

// CPU tensors, by field name.
using Sample = std::map<std::string, at::Tensor>;

// A batch's tensors are on the model's device by the time Task::Step sees them.
struct Batch {
  // Samples along the first dimension.
  std::map<std::string, at::Tensor> stacked;
  // One entry per sample.
  std::map<std::string, std::vector<at::Tensor>> ragged;

  // A field of `stacked`. Throws, listing the fields, if there is none of that name.
  const at::Tensor& operator[](const std::string& field) const;
};

class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t Size() const = 0;

  // Runs on loader threads beside the model, several at once with --loaders, so it must leave
  // LibTorch's global generator alone. Draw augmentations from `seed`, a function of the job's
  // seed, the epoch and the index.
  virtual Sample Get(int64_t index, uint64_t seed) const = 0;

  // Optional: a hash of the contents, to be compared between workers and on a resume in place of
  // a few samples.
  virtual uint64_t Fingerprint() const { return 0; }
};

// Stacks every field but the `ragged` ones. Throws, naming the sample and field, on a mismatch.
Batch StackSamples(const std::vector<Sample>& samples, const std::vector<std::string>& ragged = {});

}  // namespace gradsum
