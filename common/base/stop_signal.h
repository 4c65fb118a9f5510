#pragma once

#include <absl/status/status.h>

namespace gradsum {

// From now on SIGTERM, SIGINT and SIGHUP (unless under nohup) only ask the process to stop, and
// StopSignal reports them. A second SIGINT ends the process at once. Forked processes keep the
// usual behaviour.
void CatchStopSignals();

// From now on a second signal of any of these kinds ends the process at once.
void EndOnSecondSignal();

// The first stop signal that came, or 0. Any thread may ask.
int StopSignal();

// kCancelled, naming the first stop signal.
absl::Status StoppedBySignal();

// Call it just before exec. If signals are being caught, SIGTERM then waits until the new program
// catches it too.
void DeferStopSignal();

}  // namespace gradsum
