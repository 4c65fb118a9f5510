#include "worker/task/native_loader.h"

#include <algorithm>

#include <c10/core/DeviceGuard.h>

#include "common/base/status.h"
#include "common/tensor/compute_threads.h"
#include "common/tensor/guard.h"
#include "worker/task/native_progress.h"

namespace gradsum {

NativeLoader::NativeLoader(Task& task, c10::Device device, int threads)
    : task_(task), device_(device), datasets_{task.Data(Split::kTrain), task.Data(Split::kEval)} {
  if (!datasets_[0]) throw InputError("the task has no training set");
  for (int i = 0; i < std::max(threads, 1); ++i) {
    threads_.emplace_back([this] {
      KeepOperationsOnThisThread();
      while (const auto work = queue_.Pop()) (*work)();
    });
  }
}

DataSource::DatasetFacts NativeLoader::Describe(Split split) {
  const Dataset* data = dataset(split);
  return data != nullptr ? DatasetFacts{data->Size(), data->Fingerprint()} : DatasetFacts();
}

DataSource::Fields NativeLoader::ReadSample(Split split, int64_t index, uint64_t seed) {
  // These samples identify the data set, so they must not depend on when they are read.
  const TrainingProgress at_start = NativeProgressAtStart();
  const ProgressScope scope(at_start);
  const Sample sample = dataset(split)->Get(index, seed);
  return {sample.begin(), sample.end()};
}

void NativeLoader::Prefetch(const std::vector<SampleRequest>& requests) {
  const auto earlier = std::exchange(pending_, {});
  for (const SampleRequest& request : requests) {
    const auto same = std::ranges::find(earlier, request, [](const auto& p) { return p.first; });
    pending_.emplace_back(request, same != earlier.end() ? same->second : Start(request));
  }
}

LoadedBatch NativeLoader::Take(const SampleRequest& request) {
  const auto same = std::ranges::find(pending_, request, [](const auto& p) { return p.first; });
  const std::shared_future<Batch> batch = same != pending_.end() ? same->second : Start(request);
  if (same != pending_.end()) pending_.erase(same);
  return {std::make_shared<NativeBatch>(NativeBatch{batch.get(), request.split, request.progress}),
          std::ssize(request.indices)};
}

std::optional<CountsByName> NativeLoader::Counts(const LoadedBatch& batch) {
  const ProgressScope scope(Open(batch).progress);
  return task_.Counts(Open(batch).batch);
}

template <typename Result>
std::shared_future<Result> NativeLoader::Queue(std::function<Result()> work) {
  const auto task = std::make_shared<std::packaged_task<Result()>>(std::move(work));
  std::shared_future<Result> result = task->get_future();
  queue_.Push([task] { (*task)(); });
  return result;
}

std::shared_future<Batch> NativeLoader::Start(const SampleRequest& request) {
  std::vector<std::shared_future<std::vector<Sample>>> slices;
  const size_t size = request.indices.size();
  for (size_t i = 0, parts = std::min(threads_.size(), size); i < parts; ++i) {
    slices.push_back(Queue<std::vector<Sample>>(
        [=, this] { return ReadSamples(request, i * size / parts, (i + 1) * size / parts); }));
  }
  // Collating is queued behind the slices, so it waits only for work that has begun.
  return Queue<Batch>([this, slices, progress = request.progress] {
    const ProgressScope scope(progress);
    std::vector<Sample> samples;
    for (const auto& slice : slices) {
      samples.insert(samples.end(), slice.get().begin(), slice.get().end());
    }
    Batch batch = task_.Collate(samples);
    if (device_.is_cpu()) return batch;
    const c10::DeviceGuard guard(device_);
    return Transformed(std::move(batch), [](const at::Tensor& t) {
      return t.is_cpu() && t.is_non_overlapping_and_dense() ? t.pin_memory() : t;
    });
  });
}

std::vector<Sample> NativeLoader::ReadSamples(const SampleRequest& request, size_t begin,
                                              size_t end) const {
  const ProgressScope scope(request.progress);
  std::vector<Sample> samples;
  for (size_t i = begin; i < end; ++i) {
    const absl::Status status = Guard([&] {
      samples.push_back(dataset(request.split)->Get(request.indices[i], request.seeds[i]));
    });
    ThrowIfError(WithContext(status, "can't load sample ", request.indices[i]));
  }
  return samples;
}

Batch Transformed(Batch batch, const std::function<at::Tensor(const at::Tensor&)>& change) {
  for (auto& [field, tensor] : batch.stacked) tensor = change(tensor);
  for (auto& [field, tensors] : batch.ragged) {
    for (at::Tensor& tensor : tensors) tensor = change(tensor);
  }
  return batch;
}

}  // namespace gradsum
