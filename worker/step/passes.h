#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <c10/core/Device.h>

#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/step.pb.h"
#include "worker/task/workload.h"

// What every call of a task's step has in common.

namespace gradsum {

// The samples at the positions `range` of an epoch's order, or of the evaluation set.
SampleRequest RequestFor(const v1::Job& job, Split split, int64_t dataset_size,
                         const v1::Range& range);

// The calls of step that a share takes: one for each of its groups, or else of up to `most`
// samples.
std::vector<v1::Range> PassesOver(const v1::Range& share, int64_t most = 0);

// Runs `body`, and adds to its errors which samples it was working on.
void OnSamples(const SampleRequest& request, const std::function<void()>& body);

// Runs the step over `range` as the job asks: with its own seed, and under the job's autocast.
StepResult RunForward(Workload& workload, const v1::Job& job, c10::Device device, Split split,
                      const v1::Range& range, const AnyBatch& batch, bool preserve = false);

// Evaluates `share` without gradients. `on_predictions` gets them a few MiB at a time, in order.
v1::Report EvaluateShare(Workload& workload, const v1::Job& job, c10::Device device,
                         const v1::Range& share, int64_t pass_size,
                         const std::function<void(v1::Predictions)>& on_predictions);

}  // namespace gradsum
