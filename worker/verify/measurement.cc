#include "worker/verify/measurement.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/step/tally.h"
#include "worker/verify/rounding.h"

namespace gradsum {
namespace {

double Norm(const at::Tensor& tensor) {
  if (!tensor.defined()) return 0;
  const at::Tensor precise = tensor.to(at::kDouble);
  return (tensor.is_sparse() ? precise.coalesce()._values() : precise).norm().item<double>();
}

double Distance(const at::Tensor& a, const at::Tensor& b) {
  if (!a.defined() || !b.defined()) return Norm(a) + Norm(b);
  // A sparse tensor can be taken from a dense one, but not the other way round.
  return Norm(a.is_sparse() ? b.sub(a) : a.sub(b));
}

// What the term's value would be if no call's total cancelled another's.
double Magnitude(const Measurement& measured, const std::string& name) {
  v1::Term unsigned_sum = measured.Loss(name);
  unsigned_sum.set_total(0);
  for (const v1::Report& call : measured.calls) {
    for (const v1::Term& term : call.losses()) {
      if (term.name() != name) continue;
      unsigned_sum.set_total(unsigned_sum.total() + std::abs(term.total()));
    }
  }
  return TermValue(unsigned_sum);
}

}  // namespace

v1::Term Measurement::Loss(const std::string& name) const {
  for (const v1::Term& term : sum.losses()) {
    if (term.name() == name) return term;
  }
  return {};
}

double Measurement::Value(const std::string& name) const { return TermValue(Loss(name)); }

std::map<std::string, double> LossDifferences(const Measurement& whole, const Measurement& split) {
  std::map<std::string, double> differences;
  for (const Measurement* either : {&whole, &split}) {
    for (const v1::Term& term : either->sum.losses()) {
      const std::string& name = term.name();
      if (!std::isfinite(whole.Value(name))) continue;
      differences[name] =
          LossDifference(whole.Value(name), split.Value(name), Magnitude(split, name));
    }
  }
  return differences;
}

std::vector<double> GradientDifferences(const Measurement& whole, const Measurement& split) {
  std::vector<double> norms;
  double total_norm = 0;
  for (const at::Tensor& gradient : whole.gradients) {
    norms.push_back(Norm(gradient));
    if (std::isfinite(norms.back())) total_norm = std::hypot(total_norm, norms.back());
  }
  // A gradient that should be zero, like that of a bias before a softmax, is all rounding error.
  const double smallest_norm = std::max(1e-2 * total_norm, 1e-4);

  std::vector<double> differences(norms.size(), std::numeric_limits<double>::quiet_NaN());
  for (size_t i = 0; i < norms.size(); ++i) {
    if (!std::isfinite(norms[i])) continue;
    const double distance = Distance(whole.gradients[i], split.gradients[i]);
    differences[i] = std::isfinite(distance) ? distance / std::max(norms[i], smallest_norm)
                                             : std::numeric_limits<double>::infinity();
  }
  return differences;
}

}  // namespace gradsum
