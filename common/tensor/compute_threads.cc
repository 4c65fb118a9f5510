#include "common/tensor/compute_threads.h"

#include <thread>

#include <ATen/Parallel.h>

namespace gradsum {

void UseComputeThreads(int threads) {
  // OpenMP's count is per thread, and a thread takes the last count that any thread set when it
  // first runs an operation. Without the second setting, each would start a full team of its own.
  at::internal::lazy_init_num_threads();
  at::set_num_threads(threads);
  std::thread([] { at::set_num_threads(1); }).join();
}

}  // namespace gradsum
