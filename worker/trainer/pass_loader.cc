#include "worker/trainer/pass_loader.h"

#include <algorithm>
#include <utility>

#include "common/base/input_error.h"
#include "common/tensor/guard.h"
#include "worker/model/passes.h"

namespace gradsum {
namespace {

bool SamePositions(const v1::Range& a, const v1::Range& b) {
  return a.epoch() == b.epoch() && a.begin() == b.begin() && a.end() == b.end() &&
         a.batch_end() == b.batch_end();
}

}  // namespace

std::vector<Pass> PassLoader::Take(const v1::Range& share, int64_t pass_size) {
  Prepare(share, pass_size);
  LoadAnnounced();
  Share taken = std::exchange(announced_, {});
  ThrowIfError(taken.outcome.value_or(absl::OkStatus()));
  return std::move(taken.passes);
}

void PassLoader::Announce(const v1::Range& share, int64_t pass_size) {
  Prepare(runner_.sampler(Split::kTrain).CanLoadAhead(share) ? share : v1::Range(), pass_size);
}

void PassLoader::Prepare(const v1::Range& share, int64_t pass_size) {
  const std::vector<v1::Range> ranges = PassesOver(share, pass_size);
  if (std::ranges::equal(ranges, announced_.passes, SamePositions, {}, &Pass::range)) return;
  announced_ = {};
  std::vector<SampleRequest> requests;
  for (const v1::Range& range : ranges) {
    requests.push_back(runner_.RequestFor(Split::kTrain, range));
    announced_.passes.push_back({range, requests.back()});
  }
  runner_.workload().data().Prefetch(requests);
}

void PassLoader::LoadAnnounced() {
  if (announced_.outcome) return;
  announced_.outcome = Guard([&] {
    for (Pass& pass : announced_.passes) runner_.OnSamples(pass.request, [&] { Load(pass); });
  });
}

void PassLoader::Load(Pass& pass) {
  pass.batch = runner_.workload().data().Take(pass.request);
  if (!pass.batch.data) pass.batch = {.data = LoadStandIn().data, .stream = pass.batch.stream};
  pass.announced = runner_.workload().data().Counts(pass.batch);
  if (pass.batch.samples == 0 && pass.announced) pass.announced->clear();
}

// With two samples, the fewest that BatchNorm takes.
LoadedBatch PassLoader::LoadStandIn() {
  for (int64_t i = 0; i < runner_.sampler(Split::kTrain).trial_size(); ++i) {
    SampleRequest twice = runner_.TrialRequest(Split::kTrain, i, i + 1);
    twice.indices.push_back(twice.indices[0]);
    twice.seeds.push_back(twice.seeds[0]);
    if (LoadedBatch batch = runner_.workload().data().Take(twice); batch.data) return batch;
  }
  throw InputError("every sample of the training set is None, which stands for an unreadable one");
}

}  // namespace gradsum
