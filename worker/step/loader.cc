#include "worker/step/loader.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <absl/strings/str_join.h>
#include <c10/core/DeviceGuard.h>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/job/sample_order.h"
#include "common/step/shares.h"
#include "common/tensor/compute_threads.h"
#include "common/tensor/guard.h"

namespace gradsum {
namespace {

template <typename Change>
Batch Transformed(Batch batch, Change change) {
  for (auto& [field, tensor] : batch.stacked) tensor = change(tensor);
  for (auto& [field, tensors] : batch.ragged) {
    for (at::Tensor& tensor : tensors) tensor = change(tensor);
  }
  return batch;
}

}  // namespace

Loader::Loader(v1::Job job, Task& task, c10::Device device)
    : job_(std::move(job)),
      task_(task),
      device_(device),
      datasets_{task.Data(Split::kTrain), task.Data(Split::kEval)} {
  if (!datasets_[0]) throw InputError("the task has no training set");
  thread_ = std::jthread([this] {
    KeepOperationsOnThisThread();
    while (auto request = requests_.Pop()) (*request)();
  });
}

v1::DatasetSpec Loader::Describe(Split split) const {
  v1::DatasetSpec spec;
  if (const auto& dataset = datasets_[static_cast<int>(split)]) {
    spec.set_size(dataset->Size());
    spec.set_fingerprint(dataset->Fingerprint());
  }
  return spec;
}

void Loader::Prefetch(Split split, const v1::Range& range) {
  const std::array<int64_t, 4> key = {static_cast<int>(split), range.epoch(), range.begin(),
                                      range.end()};
  if (SizeOf(range) == 0 || (pending_.valid() && key == pending_key_)) return;
  std::packaged_task<Batch()> request([this, split, range] { return Load(split, range); });
  pending_key_ = key;
  pending_ = request.get_future();
  requests_.Push(std::move(request));
}

Batch Loader::Take(Split split, const v1::Range& range) {
  Prefetch(split, range);
  return pending_.get();
}

int64_t Loader::IndexAt(Split split, int64_t epoch, int64_t position) const {
  return split == Split::kEval ? position : SampleAt(job_, datasets_[0]->Size(), epoch, position);
}

Batch Loader::Load(Split split, const v1::Range& range) const {
  const Dataset& dataset = *datasets_[static_cast<int>(split)];
  const SeedUse use = split == Split::kTrain ? SeedUse::kTrainSample : SeedUse::kEvalSample;
  std::vector<Sample> samples;
  samples.reserve(SizeOf(range));
  for (int64_t position = range.begin(); position < range.end(); ++position) {
    const int64_t index = IndexAt(split, range.epoch(), position);
    const uint64_t seed = DeriveSeed(job_.seed(), use, {range.epoch(), index});
    ThrowIfError(WithContext(Guard([&] { samples.push_back(dataset.Get(index, seed)); }),
                             "can't load sample ", index));
  }
  Batch batch = task_.Collate(samples);
  if (device_.is_cpu()) return batch;
  const c10::DeviceGuard guard(device_);
  return Transformed(std::move(batch), [](const at::Tensor& t) {
    return t.is_cpu() && t.is_non_overlapping_and_dense() ? t.pin_memory() : t;
  });
}

std::string Loader::NameSamples(Split split, const v1::Range& range) const {
  constexpr int64_t kMostNamed = 32;
  std::vector<int64_t> indices;
  for (int64_t i = 0; i < std::min(SizeOf(range), kMostNamed); ++i) {
    indices.push_back(IndexAt(split, range.epoch(), range.begin() + i));
  }
  std::string text =
      absl::StrCat(split == Split::kEval ? "evaluation " : "",
                   indices.size() == 1 ? "sample " : "samples ", absl::StrJoin(indices, ", "));
  if (SizeOf(range) > kMostNamed) {
    absl::StrAppend(&text, " and ", SizeOf(range) - kMostNamed, " more");
  }
  return text;
}

Batch ToDevice(Batch batch, c10::Device device) {
  if (device.is_cpu()) return batch;
  return Transformed(std::move(batch), [&](const at::Tensor& t) {
    return t.to(t.options().device(device), /*non_blocking=*/true);
  });
}

}  // namespace gradsum
