#include "worker/trainer/batch_loss_share.h"

#include <algorithm>
#include <utility>

#include "common/protocol/shares.h"
#include "common/tensor/guard.h"
#include "worker/model/gathered.h"
#include "worker/model/passes.h"
#include "worker/verify/rounding.h"

namespace gradsum {
namespace {

// A GPU may use TF32 for fp32.
double RoundingBetweenDevices(const TaskRunner& runner) {
  if (runner.job().precision() != v1::PRECISION_FP32) return kHalfTolerance.loss;
  return runner.device().is_cpu() ? Tolerance().loss : kTf32Tolerance.loss;
}

}  // namespace

void BatchLossShare::Note(size_t pass, size_t passes, const Gathered& gathered) {
  own_.resize(passes);
  own_[pass] = AsLeaves(gathered);
  CheckGatherSize(own_);
}

bool BatchLossShare::is_needed() const {
  return std::ranges::any_of(own_, [](const Gathered& call) { return !call.values.empty(); });
}

bool BatchLossShare::Run() {
  std::vector<Gathered> calls = own_;
  if (collective_ != nullptr) {
    const auto others = collective_->Gather(Pack(own_, runner_.device()));
    if (!others) return false;
    calls.clear();
    for (const PackedCalls& part : others->before) {
      std::ranges::move(Unpack(part), std::back_inserter(calls));
    }
    first_ = calls.size();
    std::ranges::copy(own_, std::back_inserter(calls));
    for (const PackedCalls& part : others->after) {
      std::ranges::move(Unpack(part), std::back_inserter(calls));
    }
  }

  const v1::DeviceShare& share = assignment_.devices(0);
  if (own_.size() > 1) {
    const int64_t samples = SizeOf(PassesOver(share.range(), share.pass_size())[0]);
    attributes_before_ = runner_.state().End();
    runner_.state().AddTensorChanges(before_, own_[0].samples > 0 ? samples : 0);
  }
  const CallOptions options = runner_.OptionsForBatchLoss(Split::kTrain, assignment_.step());
  BatchLoss& loss = loss_.emplace(std::move(calls), [&](const Gathered& batch) {
    return runner_.CallBatchLoss(batch, options);
  });
  terms_ = loss.StartReport(first_, first_ + own_.size(), SizeOf(share.range()));
  loss.Backward(first_, first_ + own_.size(), assignment_.loss_scale());
  return true;
}

StepResult BatchLossShare::WithGradient(size_t pass, const StepResult& result) const {
  return loss_ ? loss_->WithGradient(first_ + pass, result) : result;
}

void BatchLossShare::SetChangesAside(v1::Report& first_pass, const TaskStudy& study) {
  if (!loss_) return;
  study.AddAttributeChanges(attributes_before_, /*splits=*/true, before_);
  after_ = first_pass;
  *first_pass.mutable_changes() = before_.changes();
}

void BatchLossShare::AddTo(v1::Report& total) const {
  if (!loss_) return;
  const v1::Report terms = terms_();
  AddBatchTerms(total, terms);
  *total.mutable_batch_losses() = terms.batch_losses();
  total.set_batch_loss_rounding(RoundingBetweenDevices(runner_));
  total.set_gathered(collective_ != nullptr);
  if (own_.size() == 1) return;
  const double weight =
      static_cast<double>(total.samples()) / static_cast<double>(after_.samples());
  ThrowIfError(
      AddBatchLossChanges(*total.mutable_changes(), before_.changes(), after_.changes(), weight));
}

}  // namespace gradsum
