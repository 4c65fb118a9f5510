#include "worker/model/joint_backward.h"

#include <set>
#include <utility>

#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/function.h>

#include "common/base/input_error.h"
#include "worker/model/gradient_hooks.h"

namespace gradsum {
namespace {

// For each call, 1 if backward from `loss` reaches it.
std::vector<double> Reached(const at::Tensor& loss, const std::vector<SharedCall>& calls) {
  const std::set<uint64_t> nodes = NodesBehind(loss);
  std::vector<double> reached;
  reached.reserve(calls.size());
  for (const SharedCall& call : calls) reached.push_back(call.node && nodes.contains(*call.node));
  return reached;
}

}  // namespace

SharedCall::SharedCall(std::string layer, const at::Tensor& token) : layer(std::move(layer)) {
  if (token.defined() && token.requires_grad()) {
    this->token = token;
    node = token.grad_fn()->sequence_nr();
  } else if (!c10::AutogradState::get_tls_state().get_fw_grad_mode()) {
    // Unlike no_grad, a custom Function's forward turns off forward AD. Its node is the newest.
    node = at::sequence_number::peek() - 1;
  }
}

at::Tensor JoinBackward(at::Tensor loss, const std::vector<SharedCall>& calls,
                        const std::function<void(std::vector<double>&)>& sum) {
  if (calls.empty()) return loss;
  // A call that a device joins may lead to earlier calls, so repeat until all devices agree.
  for (std::vector<double> own = Reached(loss, calls);;) {
    std::vector<double> all = own;
    all.push_back(1);
    sum(all);
    bool agreed = true;
    for (size_t i = 0; i < calls.size(); ++i) {
      if (all[i] == 0 || all[i] == all.back()) continue;
      agreed = false;
      // Autograd runs ready nodes latest first, so every device meets the calls in the same order.
      const at::Tensor& token = calls[i].token;
      if (own[i] == 0 && token.defined()) loss = loss.defined() ? loss.add(token) : token;
    }
    if (agreed) return loss;
    own = Reached(loss, calls);
    for (size_t i = 0; i < calls.size(); ++i) {
      if (all[i] == 0 || own[i] != 0) continue;
      throw InputError("some devices' losses depend on BatchNorm " + calls[i].layer +
                       ", but this one's " +
                       "doesn't, and it can't join their backward, since the layer ran " +
                       (calls[i].node ? "in a reentrant checkpoint. Pass use_reentrant=False"
                                      : "without gradients. Run it alike on all samples") +
                       ", return the loss also where its count is 0, or set group_size in the job");
    }
  }
}

}  // namespace gradsum
