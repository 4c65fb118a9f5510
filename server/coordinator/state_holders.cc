#include "server/coordinator/state_holders.h"

#include <algorithm>

#include "common/base/status.h"
#include "server/metrics/metrics_log.h"

namespace gradsum {

std::vector<MemberId> StateHolders::All() const {
  std::vector<MemberId> ids;
  for (const auto& [id, worker] : members_.workers) {
    if (worker.holds_state) ids.push_back(id);
  }
  return ids;
}

std::optional<MemberId> StateHolders::Source() const {
  const std::vector<MemberId> ids = All();
  if (ids.empty()) return std::nullopt;
  return *std::ranges::min_element(ids, {}, [&](MemberId id) {
    const WorkerInfo& worker = members_.workers.at(id);
    return std::pair(worker.leaving, !worker.failure.ok());
  });
}

void StateHolders::Clear() {
  for (auto& [id, worker] : members_.workers) worker.holds_state = false;
}

v1::HeldState StateHolders::State() const {
  v1::HeldState state;
  state.mutable_id()->set_incarnation(run_.options.incarnation);
  state.mutable_id()->set_number(number_);
  *state.mutable_position() = checkpointer_.Position();
  state.set_holders(static_cast<int>(All().size()));
  return state;
}

void StateHolders::Commit(v1::Commit commit, std::optional<Record> record) {
  // A worker whose task has failed takes no more orders.
  for (auto& [id, worker] : members_.workers) worker.holds_state &= worker.failure.ok();
  const std::vector<MemberId> workers = All();
  const bool is_one_device = members_.DevicesOf(workers).size() == 1;
  if (commit.compares() || commit.kind() != v1::Commit::KIND_UNSPECIFIED) {
    are_compared_ = commit.compares() || is_one_device;
  }
  if (is_one_device) commit.set_compares(false);
  ++number_;
  *commit.mutable_state() = State();
  v1::TrainingProgress& after = *commit.mutable_after() = run_.Progress();
  after.set_evaluation_is_next(run_.evaluation_due);
  after.set_training_is_done(run_.stopped || run_.plan.EndsAt(run_.steps));
  if (record) {
    const absl::Time now = run_.options.wall_clock();
    if (record->evaluation) record->time = now;
    commit.mutable_state()->add_records(ToJsonLine(*record, now));
  }
  open_ = {commit.kind(), std::move(record)};
  for (const MemberId id : workers) {
    commit.mutable_before()->set_is_leader(id == workers.front());
    commit.mutable_after()->set_is_leader(id == workers.front());
    members_.workers.at(id).owes_update = true;
    *members_.ToWorker(id).mutable_commit() = commit;
  }
}

void StateHolders::Compare() {
  v1::Commit commit;
  commit.set_compares(true);
  Commit(std::move(commit));
}

void StateHolders::OnCommitted(MemberId worker, const v1::Committed& committed) {
  WorkerInfo& info = members_.workers.at(worker);
  if (!open_ || committed.number() != number_ || !std::exchange(info.owes_update, false)) return;
  v1::Committed& answer = open_->answers.emplace_back(committed);
  for (int i = 0; i < answer.fingerprints_size(); ++i) {
    const std::string device = i < std::ssize(info.devices) ? info.devices[i].name : "a device";
    answer.mutable_fingerprints(i)->set_device(absl::StrCat(device, " of worker ", info.number));
  }
}

bool StateHolders::Conclude() {
  if (!open_) return true;
  for (const auto& [id, worker] : members_.workers) {
    if (worker.owes_update) return false;
  }
  OpenCommit commit = std::move(*open_);
  open_.reset();
  if (commit.answers.empty()) return true;
  if (commit.record) {
    for (const v1::Committed& answer : commit.answers) {
      commit.record->seconds.compute +=
          answer.seconds() / static_cast<double>(commit.answers.size());
      for (const auto& [name, value] : answer.logged()) commit.record->metrics[name] = value;
    }
    run_.out.Add(std::move(*commit.record));
  }
  Judge(commit);
  return true;
}

void StateHolders::Judge(const OpenCommit& commit) {
  std::vector<v1::Fingerprint> devices;
  for (const v1::Committed& answer : commit.answers) {
    devices.insert(devices.end(), answer.fingerprints().begin(), answer.fingerprints().end());
    if (!answer.stops() || std::exchange(run_.stopped, true)) continue;
    run_.out.Say(absl::StrCat("the task has stopped the job after step ", run_.steps));
    run_.evaluation_due = commit.kind == v1::Commit::KIND_STEP && run_.evaluation_size > 0;
  }
  if (devices.empty()) return;
  const absl::StatusOr<Drift> drift = MeasureDrift(devices, run_.partition.schema());
  drift_ = drift.value_or(Drift());
  if (drift.ok()) return;
  // Nobody can tell which of them is right.
  Clear();
  run_.StopOnError(WithContext(drift.status(), "by step ", run_.steps));
}

}  // namespace gradsum
