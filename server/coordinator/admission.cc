#include "server/coordinator/admission.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/codec/wire_formats.h"
#include "common/config/optimizer_fit.h"
#include "common/config/parameter_groups.h"
#include "common/layout/layout.h"
#include "common/protocol/agreement.h"

namespace gradsum {

using State = WorkerInfo::State;

void Admission::OnLoaded(MemberId id, const v1::Description& description) {
  WorkerInfo& worker = members_.workers.at(id);
  if (worker.state != State::kLoading) return;
  const RunIdentity& identity = run_.options.identity;
  if (run_.model) {
    const absl::Status status = CheckAgreement(*run_.model, description);
    if (!status.ok()) return members_.Dismiss(id, status);
  } else {
    run_.moved_at = run_.now;
    const absl::Status status =
        identity.Check(description, run_.resume ? &run_.resume->checkpoint : nullptr);
    if (!status.ok()) {
      if (!run_.options.others_may_join) return members_.OnFailure(id, status);
      if (identity.IsAtHome(worker)) refusal_ = WithContext(status, worker.name);
      return members_.Dismiss(id, status);
    }
  }
  worker.description = description;
  worker.state = State::kLoaded;
  members_.SetUp();
}

void Admission::ChooseModel() {
  const CoordinatorOptions& options = run_.options;
  const bool has_waited = run_.now - run_.moved_at >= options.patience;
  // Even a worker at home may be the odd one. If no other comes, the job is what has changed.
  if (members_.workers.empty() && has_waited) return run_.StopOnError(refusal_);
  const auto count = [&](State state) {
    return std::ranges::count(members_.workers, state, [](auto& one) { return one.second.state; });
  };
  const int64_t loaded = count(State::kLoaded);
  const bool is_known = run_.resume || options.identity.earlier;
  const bool no_more_come =
      count(State::kLoading) == 0 &&
      (has_waited || (!options.others_may_join && loaded >= options.min_workers));
  if (loaded == 0 || (!is_known && !no_more_come && loaded < options.min_workers)) return;
  const std::vector<MemberId> group = options.identity.LargestGroup(members_.workers);
  const bool fewer_will_do = no_more_come && (std::ssize(group) < loaded || members_.restarted());
  if (!is_known && !fewer_will_do && std::ssize(group) < options.min_workers) return;

  const v1::Description chosen = members_.workers.at(group[0]).description;
  if (const absl::Status status = Adopt(chosen); !status.ok()) {
    for (const MemberId id : group) members_.OnFailure(id, status);
    return;
  }
  for (auto next = members_.workers.begin(); next != members_.workers.end();) {
    const auto& [id, worker] = *next++;
    if (worker.state != State::kLoaded || std::ranges::binary_search(group, id)) continue;
    const absl::Status status = CheckAgreement(run_.model.value_or(chosen), worker.description);
    if (!status.ok()) members_.Dismiss(id, status);
  }
}

absl::Status Admission::Adopt(v1::Description description) {
  const v1::Job& job = run_.job;
  const int64_t samples = description.train().size();
  GRADSUM_ASSIGN_OR_RETURN(run_.plan, run_.resume
                                          ? Plan::Resume(job, samples, run_.resume->checkpoint)
                                          : Plan::Create(job, samples));
  if (run_.resume) checkpointer_.Reconcile(run_.resume->checkpoint, description);
  const v1::Schema& schema = description.schema();
  GRADSUM_ASSIGN_OR_RETURN(run_.partition,
                           PartitionEvenly(schema, run_.options.shards, run_.options.max_chunk_size,
                                           BlockSize(FormatOf(job.wire()))));
  GRADSUM_RETURN_IF_ERROR(CheckOptimizerFits(job, schema));
  run_.shards_in_use = Layout::Create(run_.partition)->ShardsInUse();
  run_.evaluation_size = description.eval().size();
  if (run_.evaluation_size == 0) {
    if (job.checkpoint().enabled() && !job.checkpoint().best().key().empty()) {
      return BadInput("checkpoint.best is set, but the task has no evaluation set");
    }
    run_.evaluation_due = false;
  }
  if (const auto unused = UnusedGroups(job.optimizer(), schema); !unused.empty()) {
    return BadInput("the optimizer group \"", unused[0], "\" gets no parameter; names look like \"",
                    ShardedTensors(schema)[0].names(0),
                    "\", and the first match wins. Correct the group, or remove it");
  }
  run_.out.PassOnWarnings("", description.warnings());
  description.clear_warnings();
  if (job.schedule().warmup_steps() > run_.plan.total_steps()) {
    run_.out.Warn(absl::StrCat("schedule.warmup_steps is ", job.schedule().warmup_steps(),
                               ", but the job has only ",
                               Counted(run_.plan.total_steps(), "step")));
  }
  run_.model = std::move(description);
  return absl::OkStatus();
}

}  // namespace gradsum
