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

// Loads a C++ task's batches on background threads, which divide each batch's samples. Throws.
class NativeLoader {
 public:
  // Opens the task's datasets. Batches for a GPU are put in pinned memory.
  NativeLoader(Task& task, c10::Device device, int threads);
  ~NativeLoader() { queue_.Close(); }

  // Null if there is no such split.
  const Dataset* dataset(Split split) const { return datasets_[static_cast<int>(split)].get(); }

  // As in Workload.
  void Prefetch(const std::vector<SampleRequest>& requests);
  Batch Take(const SampleRequest& request);

 private:
  template <typename Result>
  std::shared_future<Result> Queue(std::function<Result()> work);
  std::shared_future<Batch> Start(const SampleRequest& request);
  std::vector<Sample> Fetch(const SampleRequest& request, size_t begin, size_t end) const;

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
