#include <cmath>
#include <set>

#include <ATen/core/grad_mode.h>

#include "common/base/fault_point.h"
#include "common/base/random.h"
#include "common/protocol/protocol.h"
#include "common/protocol/timeline.h"
#include "common/tensor/guard.h"
#include "worker/model/terms.h"
#include "worker/trainer/fingerprints.h"
#include "worker/trainer/gradients.h"
#include "worker/trainer/snapshots.h"
#include "worker/trainer/updater.h"

namespace gradsum {
namespace {

// The device holds the run's whole state. Commit shows an update from top to bottom.
class DeviceUpdater final : public Updater {
 public:
  DeviceUpdater(const Parts& parts, const v1::Description& description)
      : parts_(parts),
        hashes_(description.untrained_hashes().begin(), description.untrained_hashes().end()) {
    const at::NoGradGuard no_grad;
    if (!traits_.has_optimizers) {
      optimizer_ = std::make_unique<JobOptimizer>(runner_.job().optimizer(), runner_.replica());
    }
    snapshots_ = std::make_unique<Snapshots>(runner_, optimizer_.get(), hashes_);
    NoteHashedFigures();
    task_.Save();
  }

  bool holds_state() const override { return true; }

  ReportFinisher EndBackward(const v1::Assignment& assignment) override {
    const bool measures = assignment.keeps_gradient() && parts_.rank == 0;
    const at::Tensor norm = measures ? TotalNorm(parts_.reducer.KeptSum()) : at::Tensor();
    return [used = parts_.reducer.used(), lr = optimizer_ ? 0 : task_.LearningRate(),
            read_norm =
                StartReading({norm.defined() ? Number(norm) : Number(0)})](v1::Report& report) {
      report.set_used(used);
      report.set_own_lr(lr);
      report.set_grad_norm(read_norm()[0]);
    };
  }

  void Obey(const v1::DeviceOrder& order) override {
    const at::NoGradGuard no_grad;
    if (order.has_snapshot_request()) return SendSnapshot(order.snapshot_request());
    is_whole_ = false;
    if (order.has_snapshot_part()) snapshots_->Load(order.snapshot_part());
    if (!order.has_commit()) {
      is_whole_ = order.snapshot_part().has_end();
      if (is_whole_) NoteHashedFigures();
      return;
    }
    v1::DeviceEvent answer;
    *answer.mutable_committed() = Commit(order.commit());
    is_whole_ = true;
    parts_.agent.Write(answer);
  }

 private:
  v1::Committed Commit(const v1::Commit& commit) {
    const int64_t began_at = SteadyNanos();
    v1::Committed committed;
    const auto note_written = [&](int tensor) {
      if (std::exchange(hashes_.at(tensor), 0) != 0) committed.add_written(tensor);
    };

    // First comes what the calls of the step changed, as it would on one device.
    runner_.state().Commit(commit.changes(), commit.samples());
    for (const v1::StateChange& change : commit.changes()) {
      if (change.attribute().empty()) note_written(change.tensor());
    }
    if (optimizer_ && !FirstParameterIn(commit.changes()).empty()) optimizer_->AdoptParameters();

    // Then the optimizer and the hooks. They see the same numbers and draws on every device.
    const bool is_step = commit.kind() == v1::Commit::KIND_STEP;
    if (!has_hooks()) {
      if (is_step) optimizer_->Step(ClippedSum(commit), commit.lr_factor());
    } else if (commit.kind() != v1::Commit::KIND_UNSPECIFIED) {
      runner_.workload().Seed(DeriveSeed(runner_.job().seed(), SeedUse::kHook,
                                         {commit.after().steps_done(), commit.kind()}));
      for (const int tensor : runner_.state().Keep([&] { RunHooks(commit); })) note_written(tensor);
      committed.set_stops(task_.TakeStopRequest());
      for (const auto& [name, value] : task_.TakeLogged()) {
        (*committed.mutable_logged())[name] = value;
      }
      // Optimizers make their state at the first step. Better fail now than at a checkpoint.
      if (kinds_seen_.insert(commit.kind()).second) task_.Save();
    }
    parts_.reducer.ClearGradients();
    FaultPoint("update");

    if (commit.compares()) *committed.add_fingerprints() = Fingerprint();
    committed.set_seconds(SecondsBetween(began_at, SteadyNanos()));
    return committed;
  }

  std::vector<at::Tensor> ClippedSum(const v1::Commit& commit) {
    std::vector<at::Tensor> sum = parts_.reducer.TakeSum(commit.used(), !commit.keeps_gradient());
    if (!traits_.has_before_update) Clip(sum, runner_.job().clip_grad_norm(), commit.grad_norm());
    return sum;
  }

  void RunHooks(const v1::Commit& commit) {
    task_.Receive({commit.collected().begin(), commit.collected().end()},
                  {commit.collected_numbers().begin(), commit.collected_numbers().end()});
    if (commit.kind() == v1::Commit::KIND_STEP) Update(commit);
    runner_.SetProgress(ForThisDevice(commit.after()));
    if (commit.kind() == v1::Commit::KIND_STEP) {
      task_.AfterUpdate();
    } else {
      task_.AfterEvaluation(commit.state().records().at(0));
    }
    if (optimizer_) optimizer_->AdoptParameters();
  }

  void Update(const v1::Commit& commit) {
    const std::vector<at::Tensor>& parameters = runner_.replica().parameters();
    std::vector<at::Tensor> gradients = ClippedSum(commit);
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (!gradients[i].defined()) continue;
      parameters[i].mutable_grad() = InLayoutOf(parameters[i], gradients[i]);
    }
    runner_.SetProgress(ForThisDevice(commit.before()));
    if (traits_.has_before_update) {
      task_.BeforeUpdate();
      if (optimizer_) optimizer_->AdoptParameters();
      for (size_t i = 0; i < parameters.size(); ++i) gradients[i] = parameters[i].grad();
      Clip(gradients, runner_.job().clip_grad_norm());
    }
    optimizer_ ? optimizer_->Step(gradients, commit.lr_factor()) : task_.StepOptimizers();
  }

  v1::Fingerprint Fingerprint() const {
    std::vector<at::Tensor> tensors = runner_.replica().parameters();
    for (size_t i = 0; i < hashes_.size(); ++i) {
      const bool may_differ = has_hooks() || hashes_[i] == 0;
      tensors.push_back(may_differ ? runner_.replica().untrained()[i] : at::Tensor());
    }
    v1::Fingerprint fingerprint = FingerprintOf(tensors, runner_.device());
    const auto [named_state, modes] = task_.CommonState();
    AddCombined(FingerprintOf(named_state, runner_.device()), fingerprint);
    fingerprint.add_sums(modes);
    fingerprint.add_norms(modes);
    fingerprint.set_kind(kind_);
    return fingerprint;
  }

  // A hook may write through NumPy or a kernel of its own, which no dispatcher sees. So a tensor is
  // left out of a snapshot only if it still has the figures that it had when its hash was taken.
  void NoteHashedFigures() {
    if (has_hooks()) hashed_ = FingerprintOf(runner_.replica().untrained(), runner_.device());
  }

  void ForgetOutdatedHashes() {
    const v1::Fingerprint before = hashed_;
    NoteHashedFigures();
    const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    for (int i = 0; i < before.sums_size(); ++i) {
      if (same(before.sums(i), hashed_.sums(i)) && same(before.norms(i), hashed_.norms(i))) {
        continue;
      }
      hashes_[i] = 0;
    }
  }

  // A failure goes to whoever asked, since this device may well be able to go on.
  void SendSnapshot(const v1::SnapshotRequest& request) {
    const auto send = [&](v1::SnapshotPart part) {
      part.set_transfer(request.transfer());
      v1::DeviceEvent event;
      *event.mutable_snapshot_part() = std::move(part);
      parts_.agent.Write(event);
    };
    v1::SnapshotPart last;
    *last.mutable_end() = ToOutcome(Guard([&] {
      if (!is_whole_) ThrowIfError(absl::AbortedError("its last update did not finish"));
      runner_.state().Rest();
      ForgetOutdatedHashes();
      snapshots_->Save(request, send);
    }));
    send(std::move(last));
  }

  v1::TrainingProgress ForThisDevice(v1::TrainingProgress progress) const {
    progress.set_is_leader(progress.is_leader() && parts_.rank == 0);
    return progress;
  }

  bool has_hooks() const { return !traits_.first_member.empty(); }

  const Parts parts_;
  TaskRunner& runner_ = parts_.runner;
  TaskUpdate& task_ = runner_.workload().update();
  const TaskUpdate::Traits& traits_ = runner_.update_traits();
  const std::string kind_ = parts_.backend.Kind();
  // As in v1::SnapshotHeader.
  std::vector<uint64_t> hashes_;
  v1::Fingerprint hashed_;
  // Null if the task has its own.
  std::unique_ptr<JobOptimizer> optimizer_;
  std::unique_ptr<Snapshots> snapshots_;
  std::set<int> kinds_seen_;
  // False once an update or a load has begun, until it has ended well.
  bool is_whole_ = true;
};

}  // namespace

std::unique_ptr<Updater> MakeDeviceUpdater(const Updater::Parts& parts,
                                           const v1::Description& description) {
  return std::make_unique<DeviceUpdater>(parts, description);
}

}  // namespace gradsum
