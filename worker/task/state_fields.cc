#include "worker/task/state_fields.h"

#include <torch/nn/module.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

namespace gradsum {
namespace {

using Plateau = torch::optim::ReduceLROnPlateauScheduler;

// LibTorch's schedulers keep their state private and have no way to save it. An explicit
// instantiation may name private members, and this one hands them to AddMembers.
void AddMembers(StateFields& fields, const std::string& name, torch::optim::LRScheduler& scheduler);
void AddMembers(StateFields& fields, const std::string& name, Plateau& scheduler);

template <typename Class, auto... Members>
struct PrivateMembers {
  friend void AddMembers(StateFields& fields, const std::string& name, Class& scheduler) {
    int position = 0;
    (fields.Add(name + "/" + std::to_string(position++), scheduler.*Members), ...);
  }
};

// Checkpoints depend on the order of the members.
template struct PrivateMembers<torch::optim::LRScheduler, &torch::optim::LRScheduler::step_count_>;
template struct PrivateMembers<Plateau, &Plateau::best, &Plateau::num_bad_epochs,
                               &Plateau::cooldown_counter, &Plateau::last_epoch>;

}  // namespace

void StateFields::Add(const std::string& name, torch::nn::Module& module) {
  for (const auto& tensors : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : tensors) VisitInPlace(name + "/" + item.key(), item.value());
  }
}

void StateFields::Add(const std::string& name, torch::optim::LRScheduler& scheduler) {
  AddMembers(*this, name, scheduler);
}

void StateFields::Add(const std::string& name, Plateau& scheduler) {
  AddMembers(*this, name, scheduler);
}

}  // namespace gradsum
