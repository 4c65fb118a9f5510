#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/step.pb.h"
#include "worker/task/workload.h"

namespace gradsum {

// Knows which of a data set's samples are at the positions that the coordinator gives out. The
// requests lack their progress. Throws.
class Sampler {
 public:
  virtual ~Sampler() = default;

  // Without digests of samples.
  virtual v1::DatasetSpec Describe() = 0;

  virtual SampleRequest RequestFor(const v1::Range& range) = 0;
  // Whether `range` may be requested before its step has come.
  virtual bool CanLoadAhead(const v1::Range& /*range*/) { return true; }
  // What loading `range` has shown of its epoch, if the coordinator doesn't know that yet. The
  // samples are then not to be used.
  virtual std::optional<v1::EpochFacts> FindNews(const v1::Range& /*range*/,
                                                 const v1::StreamNotes& /*notes*/) {
    return std::nullopt;
  }

  // Adds a bookmark of the sampler's own, if `range` is the one to report it.
  virtual void AddBookmarkTo(v1::StreamNotes& /*notes*/, const v1::Range& /*range*/) {}
  // Takes a bookmark that the coordinator has kept.
  virtual void Receive(const v1::Bookmark& /*bookmark*/) {}

  // For trying the task out: the first epoch's samples, or as many of them as can be had at any
  // time.
  virtual int64_t trial_size() = 0;
  virtual SampleRequest TrialRequest(int64_t begin, int64_t end) = 0;
  // The same for the positions of `range` that exist, or for others if those can't be had freely.
  virtual SampleRequest TrialRequestNear(const v1::Range& range) = 0;
};

// `job` and `data` must outlive the sampler. `restore_state` puts the model in its committed state,
// which the task's sample_order may read. It is not called before the first request.
std::unique_ptr<Sampler> MakeSampler(
    const v1::Job& job, DataSource& data, Split split, std::function<void()> restore_state = [] {});

}  // namespace gradsum
