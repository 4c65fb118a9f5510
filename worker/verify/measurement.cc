#include "worker/verify/measurement.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/protocol/tally.h"
#include "worker/model/gradient_hooks.h"
#include "worker/verify/rounding.h"

namespace gradsum {
namespace {

double Norm(const at::Tensor& tensor) {
  if (!tensor.defined()) return 0;
  return (tensor.is_sparse() ? tensor.coalesce()._values() : tensor).norm().item<double>();
}

double Distance(const at::Tensor& a, const at::Tensor& b) {
  if (!a.defined() || !b.defined()) return Norm(a) + Norm(b);
  // A sparse tensor can be taken from a dense one, but not the other way round.
  return Norm(a.is_sparse() ? b.sub(a) : a.sub(b));
}

// What the term's value would be if no call's total cancelled another's.
double Magnitude(const Measurement& measured, const TermName& name) {
  v1::Term unsigned_sum = measured.TermOf(name);
  unsigned_sum.set_total(0);
  for (const Measurement::Call& call : measured.calls) {
    const auto terms = TermsOf(call.report);
    if (terms.contains(name)) {
      unsigned_sum.set_total(unsigned_sum.total() + std::abs(terms.at(name)->total()));
    }
  }
  return TermValue(unsigned_sum, measured.sum);
}

}  // namespace

std::map<TermName, const v1::Term*> TermsOf(const v1::Report& report) {
  std::map<TermName, const v1::Term*> terms;
  for (const v1::Term& term : report.losses()) terms[{false, term.name()}] = &term;
  for (const v1::Term& term : report.metrics()) terms[{true, term.name()}] = &term;
  return terms;
}

std::string ScalarLossGraphs(const StepResult& result) {
  std::string graphs;
  for (const auto& [name, term] : result.losses) {
    if (term.form == Term::Form::kScalar) {
      graphs += ScalarOperationsBehind(term.total.tensor()) + ";";
    }
  }
  return graphs;
}

v1::Term Measurement::TermOf(const TermName& name) const {
  for (const v1::Term& term : name.is_metric ? sum.metrics() : sum.losses()) {
    if (term.name() == name.name) return term;
  }
  return {};
}

double Measurement::Value(const TermName& name) const { return TermValue(TermOf(name), sum); }

std::map<TermName, double> TermDifferences(const Measurement& whole, const Measurement& split) {
  std::map<TermName, double> differences;
  for (const Measurement* either : {&whole, &split}) {
    for (const auto& [name, term] : TermsOf(either->sum)) {
      const double value = whole.Value(name);
      if (!std::isfinite(value) || differences.contains(name)) continue;
      const double other = split.Value(name);
      differences[name] = value == other ? 0 : LossDifference(value, other, Magnitude(split, name));
    }
  }
  return differences;
}

double GradientDifference(const Measurement& whole, const Measurement& split) {
  double largest = 0;
  for (const double difference : GradientDifferences(whole, split)) {
    largest = std::fmax(largest, difference);
  }
  return largest;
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
