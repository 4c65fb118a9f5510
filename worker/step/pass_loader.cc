#include "worker/step/pass_loader.h"

#include <algorithm>
#include <utility>

#include "common/tensor/guard.h"
#include "worker/step/passes.h"

namespace gradsum {
namespace {

bool SamePositions(const v1::Range& a, const v1::Range& b) {
  return a.epoch() == b.epoch() && a.begin() == b.begin() && a.end() == b.end();
}

}  // namespace

std::vector<Pass> PassLoader::Take(const v1::Range& share, int64_t pass_size) {
  Announce(share, pass_size);
  LoadAhead();
  Share taken = std::exchange(announced_, {});
  ThrowIfError(taken.outcome.value_or(absl::OkStatus()));
  return std::move(taken.passes);
}

void PassLoader::Announce(const v1::Range& share, int64_t pass_size) {
  const std::vector<v1::Range> ranges = PassesOver(share, pass_size);
  if (std::ranges::equal(ranges, announced_.passes, SamePositions, {}, &Pass::range)) return;
  announced_ = {};
  std::vector<SampleRequest> requests;
  for (const v1::Range& range : ranges) {
    requests.push_back(RequestFor(job_, Split::kTrain, train_size_, range));
    announced_.passes.push_back({range, requests.back()});
  }
  workload_.Prefetch(requests);
}

void PassLoader::LoadAhead() {
  if (announced_.outcome) return;
  announced_.outcome = Guard([&] {
    for (Pass& pass : announced_.passes) {
      OnSamples(pass.request, [&] {
        pass.batch = workload_.Take(pass.request);
        pass.counts = workload_.Counts(pass.batch);
      });
    }
  });
}

}  // namespace gradsum
