#include "tests/end_to_end/problems/datasets.h"

#include <cmath>
#include <limits>
#include <random>
#include <stdexcept>
#include <vector>

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include "common/base/input_error.h"

namespace gradsum::test {
namespace {

// In [-1, 1).
float Draw(std::mt19937_64& random) { return static_cast<float>(random() % 2000) / 1000 - 1; }

std::vector<float> DrawFeatures(std::mt19937_64& random) {
  std::vector<float> features(kFeatures);
  for (float& feature : features) feature = Draw(random);
  return features;
}

at::Tensor Float(double value) { return at::scalar_tensor(value, at::kFloat); }

class GeneratedData : public Dataset {
 public:
  GeneratedData(const Knobs& knobs, Split split) : knobs_(knobs), split_(split) {}

  int64_t Size() const override {
    return split_ == Split::kTrain ? knobs_.samples : knobs_.eval_samples;
  }
  uint64_t Fingerprint() const override { return knobs_.fingerprint; }

 protected:
  const Knobs& knobs() const { return knobs_; }

  std::mt19937_64 RandomFor(int64_t index) const {
    if (index < 0 || index >= Size()) throw std::out_of_range("fetch outside the dataset");
    return std::mt19937_64(2 * index + (split_ == Split::kEval ? 1 : 0));
  }

 private:
  Knobs knobs_;
  Split split_;
};

class TaggerSamples : public GeneratedData {
 public:
  using GeneratedData::GeneratedData;

  Sample Get(int64_t index, uint64_t /*seed*/) const override {
    std::mt19937_64 random = RandomFor(index);
    // The first half of a batch of 12 has no labels, so every split of it has an empty share.
    const int64_t labelled = index < 6 ? 0 : 1 + index % 4;
    std::vector<int64_t> tokens;
    std::vector<int64_t> labels;
    for (int64_t position = 0; position < 4; ++position) {
      tokens.push_back(static_cast<int64_t>(random() % kVocabulary));
      labels.push_back(position < labelled ? (tokens.back() + 3) % kVocabulary : kIgnoredLabel);
    }
    // Batches of 12 hold two rare samples (far apart), none, one, and none.
    const bool rare = index == 1 || index == 10 || index == 29;
    return {{"tokens", at::tensor(tokens)},
            {"labels", at::tensor(labels)},
            {"features", at::tensor(DrawFeatures(random))},
            {"size", Float(1 + Draw(random))},
            {"positive", Float(index % 5 < 2 ? 1 : 0)},
            {"rare", at::scalar_tensor(rare, at::kBool)}};
  }
};

class RegressionSamples : public GeneratedData {
 public:
  using GeneratedData::GeneratedData;

  Sample Get(int64_t index, uint64_t seed) const override {
    if (index == knobs().throw_in_get) throw std::runtime_error("planted fault");
    if (index == knobs().input_error_in_get) throw InputError("planted fault");

    std::mt19937_64 random = RandomFor(index);
    const std::vector<float> features = DrawFeatures(random);
    float target = std::sin(2 * features[0]) + features[1] * features[2];
    if (index >= knobs().nan_begin && index < knobs().nan_end) {
      target = std::numeric_limits<float>::quiet_NaN();
    }
    std::mt19937_64 augmentation(seed);
    const float noise = knobs().augment != 0 ? Draw(augmentation) / 2 : 0;
    return {{"index", at::scalar_tensor(index, at::kLong)},
            {"features", at::tensor(features) + noise},
            {"target", Float(target)},
            {"weight", Float(static_cast<double>(index * index % 7))},
            {"noise", Float(noise)},
            {"healthy", Float(index == knobs().nan_gradient_at ? 0 : 1)}};
  }
};

std::unique_ptr<Dataset> NullIfEmpty(std::unique_ptr<Dataset> data) {
  if (data->Size() == 0) return nullptr;
  return data;
}

}  // namespace

std::unique_ptr<Dataset> TaggerData(const Knobs& knobs, Split split) {
  return NullIfEmpty(std::make_unique<TaggerSamples>(knobs, split));
}

std::unique_ptr<Dataset> RegressionData(const Knobs& knobs, Split split) {
  return NullIfEmpty(std::make_unique<RegressionSamples>(knobs, split));
}

}  // namespace gradsum::test
