#include "common/tensor/compute_threads.h"

#include <mutex>
#include <thread>

#include <ATen/Parallel.h>

namespace gradsum {

void UseComputeThreads(int threads) { at::set_num_threads(threads); }

void KeepOperationsOnThisThread() {
  // set_num_threads sets the caller's count, and also the default that other threads take on their
  // first operation. So a throwaway thread has to put the default back.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const int others = at::get_num_threads();
  if (others == 1) return;
  at::set_num_threads(1);
  std::thread([others] { at::set_num_threads(others); }).join();
}

}  // namespace gradsum
