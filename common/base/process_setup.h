#pragma once

namespace gradsum {

// Process-wide settings that every gradsum program wants. Call it first in main.
void SetUpProcess();

// From now on malloc also keeps blocks of over 32 MiB, such as a large layer's gradient, for the
// next step. Call this after loading, since the large blocks of loading are better given back.
void ReuseLargeBlocks();

// From now on, the calling thread and those that it starts don't interrupt another thread when they
// wake. Where cores are short, they then find several messages waiting, and switch less often.
void ScheduleForThroughput();

}  // namespace gradsum
