#include "tests/simulation/problem.h"

#include <cmath>

namespace gradsum::simulation {

void Problem::AddGradient(const Weights& weights, int64_t epoch, int64_t position,
                          Weights& sum) const {
  int64_t mixed = 1000 + 31 * epoch + 7 * position;
  for (int i = 0; i < kDense; ++i) mixed = 3 * mixed + static_cast<int64_t>(weights[i]);
  if (table != Table::kNone) {
    const int row = kDense + RowOf(epoch, position);
    // With staleness, rows may be newer than the other weights.
    if (job.consistency().max_staleness() == 0) mixed += static_cast<int64_t>(weights[row]);
    sum[row] += static_cast<float>(mixed % 19 - 9);
  }
  for (int i = 0; i < kDense; ++i) sum[i] += static_cast<float>(mixed * (i + 2) % 23 - 11);
}

std::vector<Weights> Problem::Train(const std::vector<Step>& steps) const {
  const int64_t round = job.consistency().steps();
  std::vector<Weights> history = {kStartingWeights};
  Weights gradient = {};
  Weights velocity = {};
  for (const auto& [batch, staleness] : steps) {
    for (int64_t position = Begin(batch); position < End(batch); ++position) {
      AddGradient(history.at(history.size() - 1 - staleness), batch / batches_in_epoch(), position,
                  gradient);
    }
    history.push_back(history.back());
    if (round > 0 && (batch % batches_in_epoch() + 1) % round != 0 && !EvaluatesAfter(batch + 1)) {
      continue;
    }
    double squared_norm = 0;
    for (const float value : gradient) squared_norm += value * value;
    const double most = job.clip_grad_norm();
    const double scale = most > 0 ? std::min(1.0, most / (std::sqrt(squared_norm) + 1e-6)) : 1;
    for (int i = 0; i < parts(); ++i) {
      gradient[i] *= static_cast<float>(scale);
      velocity[i] = gradient[i] + (i < kDense ? velocity[i] : 0);
      history.back()[i] -= velocity[i] + (round > 0 ? gradient[i] : 0);
    }
    gradient = {};
  }
  return history;
}

std::vector<Weights> Problem::TrainInOrder() const {
  std::vector<Step> steps(job.steps());
  for (int64_t batch = 0; batch < job.steps(); ++batch) steps[batch].batch = batch;
  return Train(steps);
}

}  // namespace gradsum::simulation
