#pragma once

namespace gradsum {

// Lets LibTorch spread each operation over `threads` cores.
void UseComputeThreads(int threads);

// Exempts the calling thread from UseComputeThreads. A thread that loads, sums or updates beside
// the model would otherwise start its own team, whose idle threads spin on the model's cores.
void KeepOperationsOnThisThread();

}  // namespace gradsum
