#pragma once

namespace gradsum {

// Lets LibTorch spread each operation over `threads` cores.
void UseComputeThreads(int threads);

// Exempts the calling thread. One that loads, sums or updates beside the model would otherwise
// start a team of its own, whose idle members spin on the model's cores.
void KeepOperationsOnThisThread();

}  // namespace gradsum
