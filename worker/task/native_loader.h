#pragma once

#include <array>
#include <functional>
#include <future>
#include <list>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "common/base/blocking_queue.h"
#include "worker/task/task.h"
#include "worker/task/workload.h"

namespace gradsum {

// What a LoadedBatch of a C++ task holds.
struct NativeBatch {
  Batch batch;
  Split split;
  TrainingProgress progress;
};

inline const NativeBatch& Open(const LoadedBatch& batch) {
  return *static_cast<const NativeBatch*>(batch.data.get());
}

// Loads a C++ task's batches on background threads, which divide each batch's samples. Throws.
class NativeLoader final : public DataSource {
 public:
  // Opens the task's datasets. Batches for a GPU are put in pinned memory.
  NativeLoader(Task& task, c10::Device device, int threads);
  ~NativeLoader() override { queue_.Close(); }

  DatasetFacts Describe(Split split) override;
  Fields ReadSample(Split split, int64_t index, uint64_t seed) override;
  void Prefetch(const std::vector<SampleRequest>& requests) override;
  LoadedBatch Take(const SampleRequest& request) override;
  std::optional<CountsByName> Counts(const LoadedBatch& batch) override;

 private:
  // Null if there is no such split.
  const Dataset* dataset(Split split) const { return datasets_[static_cast<int>(split)].get(); }
  template <typename Result>
  std::shared_future<Result> Queue(std::function<Result()> work);
  std::shared_future<Batch> Start(const SampleRequest& request);
  std::vector<Sample> ReadSamples(const SampleRequest& request, size_t begin, size_t end) const;

  const Task& task_;
  const c10::Device device_;
  const std::array<std::unique_ptr<Dataset>, 2> datasets_;
  std::list<std::pair<SampleRequest, std::shared_future<Batch>>> pending_;
  BlockingQueue<std::function<void()>> queue_;
  std::vector<std::jthread> threads_;
};

// `batch` with `change` applied to each of its tensors.
Batch Transformed(Batch batch, const std::function<at::Tensor(const at::Tensor&)>& change);

}  // namespace gradsum
