#include "worker/step/passes.h"

#include <algorithm>
#include <utility>

#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>

#include "common/base/input_error.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/job/sample_order.h"
#include "common/step/shares.h"
#include "common/step/tally.h"
#include "common/tensor/guard.h"
#include "common/wire/channel.h"
#include "worker/step/terms.h"

namespace gradsum {
namespace {

std::string NameSamples(const SampleRequest& request) {
  constexpr size_t kMostNamed = 32;
  const size_t size = request.indices.size();
  return absl::StrCat(request.split == Split::kEval ? "evaluation " : "",
                      size == 1 ? "sample " : "samples ",
                      absl::StrJoin(absl::MakeSpan(request.indices).subspan(0, kMostNamed), ", "),
                      size > kMostNamed ? absl::StrCat(" and ", size - kMostNamed, " more") : "");
}

// In messages that are small enough not to hold up a control stream, unless one prediction is not.
void SendPredictions(std::vector<std::string> predictions, int64_t first,
                     const std::function<void(v1::Predictions)>& send) {
  constexpr size_t kMessageBytes = 4 << 20;
  constexpr size_t kMostBytes = kMaxMessageBytes / 2;
  for (size_t next = 0; next < predictions.size();) {
    v1::Predictions message;
    message.set_first(first + static_cast<int64_t>(next));
    for (size_t bytes = 0; next < predictions.size() && bytes < kMessageBytes; ++next) {
      if (predictions[next].size() > kMostBytes) {
        throw InputError(absl::StrCat("the prediction for sample ", first + next, " takes ",
                                      predictions[next].size(), " bytes, but the limit is ",
                                      kMostBytes >> 20, " MiB; keep only what evaluate needs"));
      }
      bytes += predictions[next].size();
      message.add_values(std::move(predictions[next]));
    }
    send(std::move(message));
  }
}

}  // namespace

SampleRequest RequestFor(const v1::Job& job, Split split, int64_t dataset_size,
                         const v1::Range& range) {
  const bool train = split == Split::kTrain;
  SampleRequest request{.split = split};
  for (int64_t position = range.begin(); position < range.end(); ++position) {
    const int64_t index = train ? SampleAt(job, dataset_size, range.epoch(), position) : position;
    request.indices.push_back(index);
    request.seeds.push_back(DeriveSeed(
        job.seed(), train ? SeedUse::kTrainSample : SeedUse::kEvalSample, {range.epoch(), index}));
  }
  return request;
}

std::vector<v1::Range> PassesOver(const v1::Range& share, int64_t most) {
  if (SizeOf(share) == 0) return {};
  const int64_t count = share.groups() > 0 ? share.groups() : InGroups(share, most).groups();
  std::vector<v1::Range> passes;
  for (int64_t i = 0, parts = std::max<int64_t>(count, 1); i < parts; ++i) {
    passes.push_back(ShareOf(share, parts, i));
  }
  return passes;
}

void OnSamples(const SampleRequest& request, const std::function<void()>& body) {
  if (const absl::Status status = Guard(body); !status.ok()) {
    ThrowIfError(WithContext(status, NameSamples(request)));
  }
}

StepResult RunForward(Workload& workload, const v1::Job& job, c10::Device device, Split split,
                      const v1::Range& range, const AnyBatch& batch, bool preserve) {
  // Passes must not share dropout masks, and a group draws the same ones on any device.
  workload.Seed(DeriveSeed(job.seed(), SeedUse::kPass,
                           {static_cast<int>(split), range.epoch(), range.begin()}));
  if (job.precision() == v1::PRECISION_UNSPECIFIED) return workload.Step(batch, preserve);

  namespace autocast = at::autocast;
  autocast::set_autocast_dtype(device.type(),
                               job.precision() == v1::PRECISION_BF16 ? at::kBFloat16 : at::kHalf);
  autocast::set_autocast_enabled(device.type(), true);
  autocast::increment_nesting();
  const absl::Cleanup restore = [&] {
    autocast::decrement_nesting();
    autocast::set_autocast_enabled(device.type(), false);
    // Cached casts would outlive the weights that they were made from.
    autocast::clear_cache();
  };
  return workload.Step(batch, preserve);
}

v1::Report EvaluateShare(Workload& workload, const v1::Job& job, c10::Device device,
                         const v1::Range& share, int64_t pass_size,
                         const std::function<void(v1::Predictions)>& on_predictions) {
  const at::NoGradGuard no_grad;
  workload.SetMode(Workload::Mode::kEval);
  const std::vector<v1::Range> passes = PassesOver(share, pass_size);
  const auto request_for = [&](size_t i) { return RequestFor(job, Split::kEval, 0, passes[i]); };
  v1::Report total;
  for (size_t i = 0; i < passes.size(); ++i) {
    const SampleRequest request = request_for(i);
    OnSamples(request, [&] {
      const AnyBatch batch = workload.Take(request);
      if (i + 1 < passes.size()) workload.Prefetch({request_for(i + 1)});
      StepResult result = RunForward(workload, job, device, Split::kEval, passes[i], batch);
      v1::Report report = ReadReport(result);
      report.set_samples(SizeOf(passes[i]));
      ThrowIfError(AddReport(total, report));
      SendPredictions(std::move(result.predictions), passes[i].begin(), on_predictions);
    });
  }
  return total;
}

}  // namespace gradsum
