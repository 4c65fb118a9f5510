#include "worker/model/terms.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include <ATen/ops/stack.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/autograd.h>

#include "common/base/input_error.h"
#include "common/protocol/tally.h"
#include "worker/model/gradient_hooks.h"

namespace gradsum {
namespace {

const at::Tensor& CheckedTensor(const std::string& name, const Number& number) {
  const at::Tensor& tensor = number.tensor();
  if (tensor.defined() && tensor.numel() != 1) {
    throw InputError(absl::StrCat("\"", name, "\" has a total or count of shape [",
                                  absl::StrJoin(tensor.sizes(), ", "),
                                  "], but each must be one number; sum it first"));
  }
  return tensor;
}

v1::Term SettingsOf(const std::string& name, const Term& term) {
  v1::Term settings;
  settings.set_name(name);
  settings.set_is_sum(term.form == Term::Form::kSum);
  settings.set_weight(term.weight);
  settings.set_floor(term.floor);
  settings.set_eps(term.eps);
  settings.set_min_count(term.min_count);
  return settings;
}

// A scalar is weighted by its call's `part` of the samples. That is wrong for a mean loss v in it
// whose divisor k is another part of the batch's, K. Returns the correction: the sum of
// c v (k / K - part), where c is the scalar's derivative by v. Undefined if there is nothing to
// add.
at::Tensor DivisorCorrection(const at::Tensor& scalar, double part,
                             const std::vector<MeanLoss>& means, const CountsByName& batch) {
  std::vector<at::Tensor> values;
  std::vector<at::Tensor> corrections;
  for (const MeanLoss& mean : means) {
    const auto whole = batch.find(mean.key);
    if (whole == batch.end() || whole->second == 0 || !mean.value.requires_grad()) continue;
    const at::Tensor& divisor = mean.divisor.tensor();
    if (divisor.defined() && !divisor.is_cpu()) {
      corrections.push_back(mean.value.mul(divisor.to(at::kFloat).div(whole->second).sub(part)));
    } else {
      const double own = divisor.defined() ? divisor.item<double>() : mean.divisor.plain();
      const double excess = own / whole->second - part;
      if (std::abs(excess) < 1e-12) continue;
      corrections.push_back(mean.value.to(scalar.scalar_type()).mul(excess));
    }
    values.push_back(mean.value);
  }
  if (values.empty()) return {};
  // With a graph, since a loss's weight may be learned.
  const std::vector<at::Tensor> slopes = torch::autograd::grad(
      {scalar}, values, {}, /*retain_graph=*/true, /*create_graph=*/true, /*allow_unused=*/true);
  at::Tensor sum;
  for (size_t i = 0; i < slopes.size(); ++i) {
    if (!slopes[i].defined()) continue;
    const at::Tensor one = corrections[i].mul(slopes[i]);
    sum = sum.defined() ? sum.add(one) : one;
  }
  return sum;
}

// Reads many numbers with one transfer from the device.
class NumberReader {
 public:
  void Add(const std::string& name, const Number& number) {
    const at::Tensor& tensor = CheckedTensor(name, number);
    if (tensor.defined() && !tensor.is_cpu()) {
      places_.push_back(values_.size());
      on_device_.push_back(tensor.detach().reshape({}).to(at::kDouble));
    }
    values_.push_back(tensor.defined() && tensor.is_cpu() ? tensor.item<double>() : number.plain());
  }

  // Starts the transfer, so that one wait for the device serves all readers that were started
  // before it. Call it after the last Add.
  void Snapshot() {
    if (on_device_.empty()) return;
    const c10::Device device = on_device_[0].device();
    snapshot_ = at::stack(std::exchange(on_device_, {})).to(at::kCPU, /*non_blocking=*/true);
    stream_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }

  // In the order they were added.
  double Next() {
    Snapshot();
    if (const std::optional<c10::Stream> stream = std::exchange(stream_, std::nullopt)) {
      stream->synchronize();
      for (size_t i = 0; i < places_.size(); ++i) {
        values_[places_[i]] = snapshot_.const_data_ptr<double>()[i];
      }
    }
    return values_[next_++];
  }

 private:
  std::vector<double> values_;
  std::vector<size_t> places_;
  std::vector<at::Tensor> on_device_;
  at::Tensor snapshot_;
  // Set while the snapshot is on its way.
  std::optional<c10::Stream> stream_;
  size_t next_ = 0;
};

}  // namespace

CountsByName ReadCounts(const StepResult& output) {
  NumberReader reader;
  std::vector<std::string> names;
  for (const auto& [name, term] : output.losses) {
    if (term.form != Term::Form::kSum) reader.Add(names.emplace_back(name), term.count);
  }
  for (const MeanLoss& mean : output.means) reader.Add(names.emplace_back(mean.key), mean.divisor);
  CountsByName counts;
  for (const std::string& name : names) counts[name] = reader.Next();
  return counts;
}

at::Tensor ShareOfLoss(const StepResult& output, const CountsByName& batch) {
  at::Tensor loss;
  const auto add = [&](const at::Tensor& part) {
    if (part.defined()) loss = loss.defined() ? loss.add(part) : part;
  };
  for (const auto& [name, term] : output.losses) {
    const at::Tensor& given = CheckedTensor(name, term.total);
    if (!given.defined() || !given.requires_grad()) continue;
    const at::Tensor total = given.dim() == 0 ? given : given.reshape({});
    const auto count = batch.find(name);
    const double scale =
        TermScale(SettingsOf(name, term), count == batch.end() ? 0 : count->second);
    if (scale != 0 && term.form == Term::Form::kScalar) {
      const double part = term.count.plain() * scale;
      add(total.mul(part));
      add(DivisorCorrection(total, part, output.means, batch));
    } else if (scale != 0) {
      add(total.mul(term.weight * scale));
    } else {
      // Not through the term itself, whose derivative may be infinite just where it is switched
      // off.
      for (const at::Tensor& parameter : ParametersBehind(total)) add(parameter.sum().mul(0));
    }
  }
  return loss;
}

v1::Report ReadReport(const StepResult& output) { return StartReport(output)(); }

PendingReport StartReport(const StepResult& output) {
  v1::Report report;
  if (!output.collected.empty()) report.add_collected(output.collected);
  NumberReader reader;
  std::vector<std::string> keys;
  for (const MeanLoss& mean : output.means) {
    reader.Add(keys.emplace_back(mean.key), mean.value);
    reader.Add(mean.key, mean.divisor);
  }
  // For each term that is a scalar, the mean losses that it depends on.
  std::vector<std::optional<std::vector<size_t>>> scalars;
  const auto list = [&](const std::map<std::string, Term>& terms, auto& listed) {
    for (const auto& [name, term] : terms) {
      *listed.Add() = SettingsOf(name, term);
      reader.Add(name, term.total);
      reader.Add(name, term.count);
      scalars.emplace_back();
      if (term.form != Term::Form::kScalar) continue;
      std::vector<size_t>& means = scalars.back().emplace();
      for (size_t i = 0; i < term.slopes.size(); ++i) {
        if (term.slopes[i].defined()) reader.Add(name, term.slopes[means.emplace_back(i)]);
      }
    }
  };
  list(output.losses, *report.mutable_losses());
  list(output.metrics, *report.mutable_metrics());
  reader.Snapshot();
  return [report = std::move(report), reader = std::move(reader), keys = std::move(keys),
          scalars = std::move(scalars)]() mutable {
    std::vector<double> values;
    for (const std::string& key : keys) {
      values.push_back(reader.Next());
      (*report.mutable_divisors())[key] = reader.Next();
    }
    auto scalar = scalars.begin();
    for (auto* terms : {report.mutable_losses(), report.mutable_metrics()}) {
      for (v1::Term& term : *terms) {
        term.set_total(reader.Next());
        term.set_count(reader.Next());
        const std::optional<std::vector<size_t>>& means = *scalar++;
        if (!means) continue;
        for (const size_t i : *means) {
          const double part = reader.Next() * values[i];
          // The step may have dealt with a NaN itself.
          if (!std::isfinite(part)) continue;
          (*term.mutable_parts())[keys[i]] = part * report.divisors().at(keys[i]);
          term.set_total(term.total() - part);
        }
        term.set_total(term.total() * term.count());
      }
    }
    return std::move(report);
  };
}

std::function<std::vector<double>()> StartReading(const std::vector<Number>& numbers) {
  NumberReader reader;
  for (const Number& number : numbers) reader.Add("", number);
  reader.Snapshot();
  return [reader = std::move(reader), size = numbers.size()]() mutable {
    std::vector<double> values(size);
    for (double& value : values) value = reader.Next();
    return values;
  };
}

void CheckCounts(const CountsByName& announced, const v1::Report& report,
                 const std::string& source) {
  // Name -> what Counts and Step said. A name that one leaves out counts as 0 there.
  std::map<std::string, std::pair<double, double>> said;
  for (const auto& [name, count] : announced) said[name].first = count;
  for (const v1::Term& term : report.losses()) {
    if (term.is_sum()) {
      said.erase(term.name());
    } else {
      said[term.name()].second = term.count();
    }
  }
  for (const auto& [key, divisor] : report.divisors()) {
    if (announced.contains(key)) said[key].second = divisor;
  }
  for (const auto& [name, counts] : said) {
    const auto [before, after] = counts;
    // Weighted counts are sums of floats, which the CPU and a GPU round differently.
    if (std::abs(before - after) > 1e-5 * std::max(std::abs(before), std::abs(after))) {
      if (!announced.contains(name)) {
        throw InputError(absl::StrCat(
            source, " leaves out the loss \"", name, "\", to which its step gives a count of ",
            after,
            ". Counts are needed for all losses but a Sum, or for none: that of a scalar is the ",
            "number of samples, and that of a tensor the number of its elements"));
      }
      throw InputError(absl::StrCat(source, " gives loss \"", name, "\" a count of ", before,
                                    ", but its step gives ", after));
    }
  }
}

}  // namespace gradsum
