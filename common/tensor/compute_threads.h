#pragma once

namespace gradsum {

// Lets LibTorch spread the calling thread's operations over `threads` cores, and keeps those of
// all other threads (loading, summing, updating) on the thread itself.
void UseComputeThreads(int threads);

}  // namespace gradsum
