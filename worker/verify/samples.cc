#include "worker/verify/samples.h"

#include <algorithm>

#include "common/base/random.h"
#include "common/protocol/shares.h"

namespace gradsum {

std::vector<SampleRequest> PickBatches(const TaskRunner& runner, Split split, int64_t count,
                                       int64_t size) {
  const int64_t dataset_size = runner.sampler(split).trial_size();
  const int64_t batch_size = std::min(runner.job().batch_size(), dataset_size);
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
      const int64_t position = i * batches / count * batch_size + k * batch_size / size + jitter;
      samples.push_back(SamplesAt(runner, split, position, position + 1));
    }
    picked.push_back(Join(samples));
  }
  return picked;
}

SampleRequest SamplesAt(const TaskRunner& runner, Split split, int64_t begin, int64_t end) {
  const int64_t size = runner.sampler(split).trial_size();
  return runner.TrialRequest(split, std::min(begin, size), std::min(end, size));
}

SampleRequest Slice(const SampleRequest& samples, int64_t begin, int64_t end) {
  return {.split = samples.split,
          .indices = {samples.indices.begin() + begin, samples.indices.begin() + end},
          .seeds = {samples.seeds.begin() + begin, samples.seeds.begin() + end}};
}

SampleRequest Join(const Parts& parts) {
  SampleRequest joined{.split = parts.front().split};
  for (const SampleRequest& part : parts) {
    joined.indices.insert(joined.indices.end(), part.indices.begin(), part.indices.end());
    joined.seeds.insert(joined.seeds.end(), part.seeds.begin(), part.seeds.end());
  }
  return joined;
}

SampleRequest Without(const SampleRequest& samples, const SampleRequest& left_out) {
  SampleRequest rest{.split = samples.split};
  for (size_t i = 0; i < samples.indices.size(); ++i) {
    if (std::ranges::count(left_out.indices, samples.indices[i]) > 0) continue;
    rest.indices.push_back(samples.indices[i]);
    rest.seeds.push_back(samples.seeds[i]);
  }
  return rest;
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
