#include "worker/model/batch_norm.h"

#include <tuple>
#include <utility>

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>

#include "common/base/input_error.h"
#include "common/tensor/guard.h"
#include "worker/model/batch_norm_hook.h"
#include "worker/model/joint_backward.h"
#include "worker/task/intercept.h"

namespace gradsum {

struct WholeBatchNorm::State {
  Workload& workload;
  const Replica& replica;
  Exchange exchange;
  // Since the last Join.
  std::vector<SharedCall> calls;
  bool standing_in = false;
};

namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using State = WholeBatchNorm::State;

// Each operator on the per-channel tensors costs far more than its arithmetic, so the code below
// uses few, works in place, and spares them autograd and the watch for writes to the model.
struct Unwatched {
  c10::impl::ExcludeDispatchKeyGuard no_watch{kWritesKey};
  at::AutoDispatchBelowADInplaceOrView no_autograd;
};

// Two rows of doubles.
at::Tensor Pair(const at::Tensor& first, const at::Tensor& second) {
  return at::stack({first, second}).to(at::kDouble);
}

// Sums `values` in place, and returns the sum of `number`, or nothing if the attempt was dropped.
std::optional<double> SumOverDevices(State& state, const std::string& label, double number,
                                     const at::Tensor& values) {
  std::vector<double> numbers = {number};
  return state.exchange(label, numbers, values) ? std::optional(numbers[0]) : std::nullopt;
}

// The type that LibTorch's kernels want the per-channel tensors in.
at::TensorOptions ChannelOptions(const BatchNormCall& call) {
  if (call.weight.defined()) return call.weight.options().requires_grad(std::nullopt);
  return at::TensorOptions(call.input.device()).dtype(at::toOpMathType(call.input.scalar_type()));
}

// What backward needs besides tensors.
struct Layer : torch::CustomClassHolder {
  std::weak_ptr<State> state;
  std::string name;
  // In the whole batch. The count is at least 2, so that it can be divided by.
  bool has_values = false;
  double values_per_channel = 0;
  double eps = 0;
};

// Normalizes with the whole batch's statistics. Its second output is a token.
struct SharedNorm : torch::autograd::Function<SharedNorm> {
  static variable_list forward(AutogradContext* context, const at::Tensor& input,
                               const std::optional<at::Tensor>& maybe_weight,
                               const std::optional<at::Tensor>& maybe_bias, const at::Tensor& mean,
                               const at::Tensor& variance, const c10::intrusive_ptr<Layer>& layer) {
    const at::Tensor weight = maybe_weight.value_or(at::Tensor());
    const at::Tensor bias = maybe_bias.value_or(at::Tensor());
    context->set_materialize_grads(false);
    context->save_for_backward({input, weight, mean, variance});
    context->saved_data["layer"] = c10::IValue::make_capsule(layer);
    context->saved_data["has_bias"] = bias.defined();
    return {Normalize(input, weight, bias, mean, variance, layer->eps),
            at::zeros({}, at::TensorOptions(input.device()).dtype(at::kFloat))};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto layer =
        c10::static_intrusive_pointer_cast<Layer>(context->saved_data["layer"].toCapsule());
    const std::shared_ptr<State> state = layer->state.lock();
    if (!state || at::GradMode::is_enabled()) {
      throw InputError("BatchNorm " + layer->name +
                       " can't be differentiated twice, or in a later " +
                       "step, with the whole batch's statistics; set group_size in the job");
    }
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &input = saved[0], &weight = saved[1], &mean = saved[2], &variance = saved[3];

    // First as if the statistics were constants.
    const Unwatched unwatched;
    at::Tensor direct = gradients[0];
    at::Tensor of_weight;
    at::Tensor of_bias;
    // On no values, LibTorch's kernel would divide by zero.
    if (direct.defined() && input.numel() > 0) {
      const at::Tensor unsaved = at::empty({0}, mean.options());
      // CUDA's kernel gives the two sums only as the gradients of a weight and a bias.
      const at::Tensor scale = weight.defined() ? weight : at::ones(mean.sizes(), mean.options());
      std::tie(direct, of_weight, of_bias) =
          at::native_batch_norm_backward(gradients[0], input, scale, mean, variance, unsaved,
                                         unsaved, /*train=*/false, layer->eps, {true, true, true});
    } else {
      of_weight = of_bias = at::zeros(mean.sizes(), mean.options());
    }
    const at::Tensor sums = Pair(of_weight, of_bias);
    const double devices_with_gradients =
        SumOverDevices(*state, "the backward of " + layer->name, direct.defined() ? 1 : 0, sums)
            .value_or(0);
    variable_list results(6);
    if (devices_with_gradients == 0 || state->standing_in) return results;

    // Then what reaches this device's input through the statistics, from every device's loss:
    // -weight / deviation * (sum(g * normalized) * normalized + sum(g)) / N
    const at::Tensor factor = variance.add(layer->eps).rsqrt_();
    if (weight.defined()) factor.mul_(weight);
    sums.mul_(-1 / layer->values_per_channel);
    results[0] = Normalize(input, sums[0].to(mean.options()).mul_(factor),
                           sums[1].to(mean.options()).mul_(factor), mean, variance, layer->eps);
    if (direct.defined()) results[0].add_(direct);
    if (weight.defined()) results[1] = of_weight;
    if (context->saved_data["has_bias"].toBool()) results[2] = of_bias;
    return results;
  }
};

std::string LayerName(const Replica& replica, const BatchNormCall& call) {
  const std::string key =
      replica.NameOf(call.running_mean.defined() ? call.running_mean : call.weight);
  if (key.empty()) return "a layer of " + std::to_string(call.input.size(1)) + " channels";
  return '"' + key.substr(0, key.rfind('.')) + '"';
}

// The whole batch's mean and biased variance, as two rows of doubles.
at::Tensor MeasureMoments(State& state, const at::Tensor& input, Layer& layer) {
  const Unwatched unwatched;
  const auto own = static_cast<double>(state.standing_in ? 0 : input.numel() / input.size(1));
  at::Tensor moments;
  if (own > 0) {
    // CUDA's kernel gives floats for halves by itself.
    const at::Tensor precise =
        input.is_cuda() ? input : input.to(at::toOpMathType(input.scalar_type()));
    moments = std::apply(Pair, at::batch_norm_update_stats(precise, {}, {}, 0));
  } else {
    moments = at::zeros({2, input.size(1)}, at::TensorOptions(input.device()).dtype(at::kDouble));
  }
  const at::Tensor mean = moments[0];
  const at::Tensor variance = moments[1];
  // In doubles, the squares lose less than the floats that they came from have lost.
  variance.addcmul_(mean, mean);
  const std::optional<double> count = SumOverDevices(state, layer.name, own, moments.mul_(own));
  if (count == 1) {
    throw InputError("BatchNorm " + layer.name + " needs more than 1 value per channel in the " +
                     "whole batch; if this is an epoch's last batch, set drop_last in the job");
  }
  layer.has_values = count.value_or(own) > 0;
  layer.values_per_channel = std::max(count.value_or(own), 2.0);
  moments.div_(layer.values_per_channel);
  variance.addcmul_(mean, mean, -1).clamp_min_(0);
  return moments;
}

// Returns the whole batch's mean and biased variance, and moves the running statistics to them.
std::pair<at::Tensor, at::Tensor> Measure(State& state, const BatchNormCall& call, Layer& layer) {
  const at::NoGradGuard no_grad;
  const at::Tensor moments = MeasureMoments(state, call.input, layer);
  const at::Tensor mean = moments[0].to(ChannelOptions(call));
  if (call.running_mean.defined() && layer.has_values) {
    const double unbias = layer.values_per_channel / (layer.values_per_channel - 1);
    const bool has_same_type = mean.dtype() == call.running_mean.dtype();
    call.running_mean.variable_data().lerp_(
        has_same_type ? mean : moments[0].to(call.running_mean.options()), call.momentum);
    call.running_var.variable_data().lerp_((moments[1] * unbias).to(call.running_var.options()),
                                           call.momentum);
  }
  return {mean, moments[1].to(ChannelOptions(call))};
}

// The running statistics move towards a mean over the instances, and so by the mean of the moves
// that each device's instances would make.
at::Tensor TrackInstances(State& state, const BatchNormCall& call) {
  const at::Tensor mean = call.running_mean.clone();
  const at::Tensor variance = call.running_var.clone();
  const double own = state.standing_in ? 0 : static_cast<double>(call.input.size(0));
  at::Tensor result =
      own > 0 ? NormalizeInstances(call, mean, variance) : NormalizeInstances(call, {}, {});
  const at::NoGradGuard no_grad;
  const at::Tensor sums = Pair(mean, variance).mul_(own);
  const double count = SumOverDevices(state, LayerName(state.replica, call), own, sums).value_or(0);
  if (count > 0) {
    call.running_mean.variable_data().copy_(sums[0] / count);
    call.running_var.variable_data().copy_(sums[1] / count);
  }
  return result;
}

at::Tensor NormalizeOverDevices(const std::shared_ptr<State>& state, BatchNormCall call) {
  if (!call.training) {
    const std::optional<double> momentum = state->workload.ClaimBatchNorm(call.running_mean);
    if (!momentum) return {};
    call.momentum = *momentum;
  }
  // The tensors that torch.compile traces with have no values.
  if (call.input.has_storage() && call.input.storage().device().is_meta()) {
    throw InputError(
        "BatchNorm can't use the whole batch's statistics under torch.compile; set "
        "group_size in the job, or don't compile the model");
  }
  if (call.per_instance) return TrackInstances(*state, call);
  const auto layer = c10::make_intrusive<Layer>();
  layer->state = state;
  layer->name = LayerName(state->replica, call);
  layer->eps = call.eps;
  const auto [mean, variance] = Measure(*state, call, *layer);
  if (!at::GradMode::is_enabled()) {
    state->calls.emplace_back(layer->name, at::Tensor());
    return Normalize(call.input, call.weight, call.bias, mean, variance, call.eps);
  }
  const auto if_defined = [](const at::Tensor& t) {
    return t.defined() ? std::optional(t) : std::nullopt;
  };
  const variable_list outputs = SharedNorm::apply(call.input, if_defined(call.weight),
                                                  if_defined(call.bias), mean, variance, layer);
  state->calls.emplace_back(layer->name, outputs[1]);
  return outputs[0];
}

}  // namespace

WholeBatchNorm::WholeBatchNorm(Workload& workload, const Replica& replica, Exchange exchange)
    : state_(std::make_shared<State>(State{workload, replica, std::move(exchange)})) {
  Enable();
}

WholeBatchNorm::~WholeBatchNorm() {
  Guard([&] { Disable(); }).IgnoreError();
}

void WholeBatchNorm::Enable() {
  state_->workload.SyncBatchNorm(true);
  SetBatchNormHook(
      [this](BatchNormCall call) { return NormalizeOverDevices(state_, std::move(call)); });
}

void WholeBatchNorm::Disable() {
  SetBatchNormHook(nullptr);
  state_->workload.SyncBatchNorm(false);
}

void WholeBatchNorm::Without(const std::function<void()>& body) {
  Disable();
  body();
  Enable();
}

at::Tensor WholeBatchNorm::Join(at::Tensor loss) {
  return JoinBackward(std::move(loss), std::exchange(state_->calls, {}),
                      [&](auto& values) { state_->exchange("the start of backward", values, {}); });
}

void WholeBatchNorm::SetStandingIn(bool standing_in) { state_->standing_in = standing_in; }

FixedBatchNorm::FixedBatchNorm(Workload& workload, const Replica& replica) {
  SetBatchNormHook([this, &workload, &replica](const BatchNormCall& call) {
    if (!call.training && !workload.ClaimBatchNorm(call.running_mean)) return at::Tensor();
    layers_.push_back(LayerName(replica, call));
    if (call.per_instance) return NormalizeInstances(call, {}, {});
    const auto channels = call.input.size(1);
    const bool tracked = call.running_mean.defined();
    return Normalize(call.input, call.weight, call.bias,
                     tracked ? call.running_mean : at::zeros({channels}, ChannelOptions(call)),
                     tracked ? call.running_var : at::ones({channels}, ChannelOptions(call)),
                     call.eps);
  });
}

FixedBatchNorm::~FixedBatchNorm() { SetBatchNormHook(nullptr); }

}  // namespace gradsum
