#include <cmath>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_like.h>

#include "worker/trainer/gradients.h"
#include "worker/trainer/job_optimizer.h"
#include "worker/trainer/updater.h"

namespace gradsum {
namespace {

// The shards hold the weights between rounds. Within one, the device runs the optimizer itself.
class LocalUpdater final : public Updater {
 public:
  explicit LocalUpdater(const Parts& parts) : parts_(parts), shards_(MakeShardUpdater(parts)) {
    for (const auto& [spec, tensor] : optimizer_.State()) {
      counted_state_.push_back(at::empty_like(tensor, tensor.options().device(at::kCPU)));
    }
  }

  bool holds_state() const override { return false; }
  void Upload() override { shards_->Upload(); }
  void BeginAttempt(const v1::DeviceWork& work) override { shards_->BeginAttempt(work); }

  ReportFinisher EndBackward(const v1::Assignment& /*assignment*/) override {
    return [used = parts_.reducer.used()](v1::Report& report) { report.set_used(used); };
  }

  void Obey(const v1::DeviceOrder& order) override {
    const at::NoGradGuard no_grad;
    if (order.has_begin_round()) return BeginRound(order.begin_round());
    v1::DeviceEvent answer;
    if (order.has_local_update()) {
      answer.mutable_report()->set_grad_norm(Update(order.local_update()));
    } else if (order.has_end_round()) {
      PushChange(order.end_round().part());
      answer.mutable_report();
    } else {
      return shards_->Obey(order);
    }
    parts_.agent.Write(answer);
  }

 private:
  void BeginRound(const v1::BeginRound& order) {
    parts_.reducer.LoadWeights();
    const std::vector<at::Tensor>& loaded = parts_.reducer.loaded_weights();
    for (int i = 0; i < std::ssize(loaded); ++i) {
      const at::Tensor& master = optimizer_.weights(i);
      if (!master.is_same(parts_.runner.replica().parameters()[i])) master.copy_(loaded[i]);
    }
    stepped_.assign(loaded.size(), at::Tensor());

    if (order.is_first()) optimizer_.Reset();
    const bool keeps = order.is_first() || order.last_round_counted();
    for (int i = 0; const auto& [spec, tensor] : optimizer_.State()) {
      const at::Tensor& counted = counted_state_[i++];
      keeps ? counted.copy_(tensor) : tensor.copy_(counted);
    }
  }

  double Update(const v1::LocalUpdate& order) {
    std::vector<at::Tensor> sum = parts_.reducer.TakeSum(order.used(), /*pulled=*/false);
    const at::Tensor total = TotalNorm(sum);
    const double norm = total.defined() ? total.item<double>() : 0;
    if (order.loss_is_finite() && std::isfinite(norm)) {
      Clip(sum, parts_.runner.job().clip_grad_norm(), norm);
      optimizer_.Step(sum, order.lr_factor());
      for (int i = 0; i < std::ssize(sum); ++i) {
        if (sum[i].defined()) stepped_[i] = optimizer_.weights(i);
      }
    }
    // Whatever still refers to the sum would get a copy of it.
    sum.clear();
    parts_.reducer.ClearGradients();
    return norm;
  }

  // The worker's devices have all made the same change, so all but the first add zeros.
  void PushChange(double part) {
    if (parts_.rank != 0) stepped_.assign(stepped_.size(), at::Tensor());
    parts_.reducer.ContributeChange(stepped_, part, parts_.bucket_sender(/*lr_factor=*/1));
  }

  const Parts parts_;
  const std::unique_ptr<Updater> shards_;
  JobOptimizer optimizer_{parts_.runner.job().optimizer(), parts_.runner.replica()};
  // The optimizer's state as the last round that counted left it, in host memory.
  std::vector<at::Tensor> counted_state_;
  // The weights of the parameters that have had a step in this round, and undefined for the others.
  std::vector<at::Tensor> stepped_;
};

}  // namespace

std::unique_ptr<Updater> MakeLocalUpdater(const Updater::Parts& parts) {
  const at::NoGradGuard no_grad;
  return std::make_unique<LocalUpdater>(parts);
}

}  // namespace gradsum
