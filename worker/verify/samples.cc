#include "worker/verify/samples.h"

#include <algorithm>

#include "common/base/random.h"
#include "common/step/shares.h"
#include "worker/step/passes.h"

namespace gradsum {

std::vector<SampleRequest> PickBatches(const v1::Job& job, int64_t dataset_size, int64_t count,
                                       int64_t size) {
  const int64_t batch_size = std::min(job.batch_size(), dataset_size);
  if (batch_size == 0) return {};
  const int64_t batches = dataset_size / batch_size;
  size = std::min(size, batch_size);
  const int64_t spacing = batch_size / size;
  count = std::min(count, batches * spacing);
  std::vector<SampleRequest> picked;
  for (int64_t i = 0; i < count; ++i) {
    Parts samples;
    for (int64_t k = 0; k < size; ++k) {
      // Uneven, in case the data repeats with the same period.
      const auto jitter = static_cast<int64_t>(Mix(i * size + k) % spacing);
      v1::Range position;
      position.set_begin(i * batches / count * batch_size + k * batch_size / size + jitter);
      position.set_end(position.begin() + 1);
      samples.push_back(RequestFor(job, Split::kTrain, dataset_size, position));
    }
    picked.push_back(Join(samples));
  }
  return picked;
}

SampleRequest Slice(const SampleRequest& samples, int64_t begin, int64_t end) {
  return {.indices = {samples.indices.begin() + begin, samples.indices.begin() + end},
          .seeds = {samples.seeds.begin() + begin, samples.seeds.begin() + end}};
}

SampleRequest Join(const Parts& parts) {
  SampleRequest joined;
  for (const SampleRequest& part : parts) {
    joined.indices.insert(joined.indices.end(), part.indices.begin(), part.indices.end());
    joined.seeds.insert(joined.seeds.end(), part.seeds.begin(), part.seeds.end());
  }
  return joined;
}

Parts CutEvenly(const SampleRequest& samples, int64_t parts) {
  v1::Range all;
  all.set_end(SizeOf(samples));
  Parts cut;
  for (int i = 0; i < parts; ++i) {
    const v1::Range part = ShareOf(all, static_cast<int>(parts), i);
    cut.push_back(Slice(samples, part.begin(), part.end()));
  }
  return cut;
}

Parts CutUnevenly(const SampleRequest& samples) {
  const int64_t cut = (SizeOf(samples) + 1) / 3;
  return {Slice(samples, 0, cut), Slice(samples, cut, SizeOf(samples))};
}

}  // namespace gradsum
