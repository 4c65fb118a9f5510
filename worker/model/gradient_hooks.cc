#include "worker/model/gradient_hooks.h"

#include <memory>
#include <unordered_set>
#include <utility>

#include <absl/strings/str_join.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/csrc/autograd/variable.h>

namespace gradsum {
namespace {

namespace autograd = torch::autograd;

// `visit` gets an edge to each node, and says whether to go on behind it.
template <typename Visit>
void ForEachNodeBehind(const at::Tensor& value, Visit visit) {
  std::unordered_set<const autograd::Node*> seen;
  for (autograd::edge_list open = {{value.grad_fn(), 0}}; !open.empty();) {
    const autograd::Edge edge = std::move(open.back());
    open.pop_back();
    if (!edge.function || !seen.insert(edge.function.get()).second || !visit(edge)) continue;
    const autograd::edge_list& next = edge.function->next_edges();
    open.insert(open.end(), next.begin(), next.end());
  }
}

const autograd::AccumulateGrad* AsLeaf(const autograd::Edge& edge) {
  return dynamic_cast<const autograd::AccumulateGrad*>(edge.function.get());
}

bool LooksUpAParameter(const autograd::Node& node) {
  return (node.name() == "EmbeddingBackward0" || node.name() == "EmbeddingBagBackward0") &&
         AsLeaf(node.next_edge(0)) != nullptr;
}

}  // namespace

struct GradientHooks::Installed {
  // A parameter holds its accumulator only weakly, and the hook would go with it.
  decltype(autograd::impl::grad_accumulator(std::declval<at::Tensor>())) accumulator;
  uintptr_t key = 0;
};

GradientHooks::GradientHooks(const std::vector<at::Tensor>& parameters,
                             std::function<void(int)> on_gradient)
    : on_gradient_(std::move(on_gradient)) {
  for (int i = 0; i < std::ssize(parameters); ++i) {
    Installed& hook = installed_.emplace_back();
    // A frozen parameter has no accumulator, so make one now for when the parameter is unfrozen.
    const bool trains = parameters[i].requires_grad();
    hook.accumulator = autograd::impl::grad_accumulator(parameters[i].set_requires_grad(true));
    parameters[i].set_requires_grad(trains);
    hook.key = hook.accumulator->add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(
        [this, i](const autograd::variable_list& outputs,
                  const autograd::variable_list& /*inputs*/) {
          on_gradient_(i);
          return outputs;
        }));
  }
}

GradientHooks::~GradientHooks() {
  for (const Installed& hook : installed_) hook.accumulator->del_post_hook(hook.key);
}

std::vector<at::Tensor> ParametersBehind(const at::Tensor& value) {
  if (!value.grad_fn()) return {value};
  std::vector<at::Tensor> parameters;
  ForEachNodeBehind(value, [&](const autograd::Edge& edge) {
    if (const auto* leaf = AsLeaf(edge)) parameters.push_back(leaf->variable);
    if (!LooksUpAParameter(*edge.function)) return true;
    parameters.push_back(edge.function->input_metadata(0).zeros_like());
    autograd::impl::set_gradient_edge(parameters.back(), edge);
    return false;
  });
  return parameters;
}

std::string ScalarOperationsBehind(const at::Tensor& value) {
  // More than a few of one kind come from a loop, whose length may follow the samples.
  constexpr size_t kMostOfOneKind = 6;
  std::multiset<std::string> names;
  if (!value.defined()) return "";
  ForEachNodeBehind(value, [&](const autograd::Edge& edge) {
    const auto& result = edge.function->input_metadata(edge.input_nr);
    if (result.is_nested_tensor() || !result.shape_as_dim_vector().empty()) return false;
    const std::string name = edge.function->name();
    if (names.count(name) < kMostOfOneKind) names.insert(name);
    return true;
  });
  return absl::StrJoin(names, " ");
}

std::set<uint64_t> NodesBehind(const at::Tensor& value) {
  std::set<uint64_t> nodes;
  if (!value.defined()) return nodes;
  ForEachNodeBehind(value, [&](const autograd::Edge& edge) {
    nodes.insert(edge.function->sequence_nr());
    return true;
  });
  return nodes;
}

}  // namespace gradsum
