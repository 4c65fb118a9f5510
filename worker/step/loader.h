#pragma once

#include <array>
#include <future>
#include <memory>
#include <string>
#include <thread>

#include "common/base/blocking_queue.h"
#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/model.pb.h"
#include "gradsum/v1/step.pb.h"
#include "worker/task/task.h"

namespace gradsum {

// Turns positions in an epoch into batches, on a thread of its own and one batch ahead. Throws.
class Loader {
 public:
  // Opens the task's datasets. Batches for a GPU are put in pinned memory.
  Loader(v1::Job job, Task& task, c10::Device device);
  ~Loader() { requests_.Close(); }

  v1::DatasetSpec Describe(Split split) const;

  // Starts on a batch that Take is likely to be asked for next.
  void Prefetch(Split split, const v1::Range& range);

  // The batch is on the CPU. An error from a sample names its index.
  Batch Take(Split split, const v1::Range& range);

  // "samples 4, 17, 9", shortened if there are many.
  std::string NameSamples(Split split, const v1::Range& range) const;

 private:
  int64_t IndexAt(Split split, int64_t epoch, int64_t position) const;
  Batch Load(Split split, const v1::Range& range) const;

  const v1::Job job_;
  const Task& task_;
  const c10::Device device_;
  // By split.
  const std::array<std::unique_ptr<Dataset>, 2> datasets_;

  std::array<int64_t, 4> pending_key_ = {};
  std::future<Batch> pending_;
  BlockingQueue<std::packaged_task<Batch()>> requests_;
  std::jthread thread_;
};

Batch ToDevice(Batch batch, c10::Device device);

}  // namespace gradsum
