#include "server/coordinator/admission.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/codec/wire_formats.h"
#include "common/config/optimizer_fit.h"
#include "common/config/parameter_groups.h"
#include "common/config/schedule.h"
#include "common/layout/layout.h"
#include "common/protocol/agreement.h"
#include "server/coordinator/update_site.h"

namespace gradsum {
namespace {

using State = WorkerInfo::State;

// Whether the worker reads the job file's own folder, and so has what the user means.
bool IsAtHome(const WorkerInfo& worker, const RunIdentity& identity) {
  return worker.host == identity.own_host && !worker.has_other_root;
}

absl::Status CheckAgainstCheckpoint(const v1::Description& saved, const v1::Description& worker,
                                    const RunIdentity& identity) {
  if (const absl::Status status = CheckModel(saved.schema(), worker.schema()); !status.ok()) {
    return BadInput("the task differs from the one in the checkpoint: ", status.message(),
                    ". To start afresh, choose another --out");
  }
  std::string problems;
  std::string flags;
  for (const auto& [key, text] : IdentityDifferences(saved, worker)) {
    if (identity.earlier || identity.allowed_changes.contains(key)) continue;
    absl::StrAppend(&problems, "\n", text);
    absl::StrAppend(&flags, " --allow-change ", key);
  }
  if (problems.empty()) return absl::OkStatus();
  return BadInput("the task differs from the one in the checkpoint:", problems,
                  "\nUndo that, or start afresh with another --out, or go on with", flags);
}

// Checks a worker before the model is known: against the earlier incarnation, or else the
// checkpoint, or else the server's own files.
absl::Status CheckFirstWorker(const RunState& run, const v1::Description& worker) {
  const RunIdentity& identity = run.options.identity;
  if (identity.earlier) GRADSUM_RETURN_IF_ERROR(CheckIdentity(*identity.earlier, worker));
  if (run.resume) return CheckAgainstCheckpoint(run.resume->checkpoint.model(), worker, identity);
  if (identity.earlier || !identity.own_source) return absl::OkStatus();
  for (const v1::Source& source : worker.sources()) {
    if (identity.own_source(source.path()).value_or(source.checksum()) == source.checksum()) {
      continue;
    }
    return BadInput("its copy of ", source.path(), " differs from the one beside the job file");
  }
  return absl::OkStatus();
}

absl::StatusOr<Plan> MakePlan(const RunState& run, const v1::DatasetSpec& data) {
  const v1::Job& job = run.job;
  GRADSUM_ASSIGN_OR_RETURN(Plan plan, run.resume ? Plan::Resume(job, data, run.resume->checkpoint)
                                                 : Plan::Create(job, data));
  if (run.options.identity.allowed_changes.contains("data")) plan.ForgetEpoch();
  if (data.is_stream() && plan.total_steps() == 0 && NeedsTotalSteps(job.schedule())) {
    return BadInput("the schedule needs the number of steps, but the training stream has no ",
                    "length; set `steps` in place of `epochs`, or give the stream a __len__");
  }
  return plan;
}

// The most workers that have loaded and agree with each other. Of equal groups, that with a worker
// at home wins, and then the earliest. At least one worker must have loaded.
std::vector<MemberId> LargestGroup(const std::map<MemberId, WorkerInfo>& workers,
                                   const RunIdentity& identity) {
  std::vector<std::vector<MemberId>> groups;
  for (const auto& [id, worker] : workers) {
    if (worker.state != State::kLoaded) continue;
    const v1::Description& own = worker.description;
    auto group = std::ranges::find_if(groups, [&](const std::vector<MemberId>& members) {
      return CheckAgreement(workers.at(members[0]).description, own).ok();
    });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(id);
  }
  const auto is_at_home = [&](MemberId id) { return IsAtHome(workers.at(id), identity); };
  return *std::ranges::max_element(groups, {}, [&](const auto& members) {
    return std::pair(members.size(), std::ranges::any_of(members, is_at_home));
  });
}

}  // namespace

void Admission::OnLoaded(MemberId id, const v1::Description& description) {
  WorkerInfo& worker = members_.workers.at(id);
  if (worker.state != State::kLoading) return;
  if (run_.model) {
    const absl::Status status = CheckAgreement(*run_.model, description);
    if (!status.ok()) return members_.Dismiss(id, status);
  } else {
    run_.moved_at = run_.now;
    const absl::Status status = CheckFirstWorker(run_, description);
    if (!status.ok()) {
      if (!run_.options.others_may_join) return members_.OnFailure(id, status);
      if (IsAtHome(worker, run_.options.identity)) refusal_ = WithContext(status, worker.name);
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
  const std::vector<MemberId> group = LargestGroup(members_.workers, options.identity);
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
  GRADSUM_ASSIGN_OR_RETURN(run_.plan, MakePlan(run_, description.train()));
  if (run_.resume) checkpointer_.Reconcile(run_.resume->checkpoint, description);
  const v1::Schema& schema = description.schema();
  GRADSUM_ASSIGN_OR_RETURN(const UpdateSite site, ChooseUpdateSite(run_.JobAsRun(), description,
                                                                   policy_.AllowsUpdateOnDevices(),
                                                                   run_.options.prefers_devices));
  const Format wire = FormatOf(job.wire());
  const bool holds_doubles =
      wire == Format::kFloat32 &&
      std::ranges::count(schema.parameters(), v1::DTYPE_F64, &v1::TensorSpec::dtype) > 0;
  GRADSUM_ASSIGN_OR_RETURN(run_.partition,
                           PartitionEvenly(schema, run_.options.shards, run_.options.max_chunk_size,
                                           BlockSize(wire), holds_doubles));
  run_.partition.set_sums_only(site.on_devices);
  run_.update_reason = site.reason;
  GRADSUM_RETURN_IF_ERROR(CheckOptimizerFits(job, schema));
  run_.shards_in_use = Layout::Create(run_.partition)->ShardsInUse();
  run_.evaluation_size = description.eval().size();
  if (run_.evaluation_size == 0) {
    if (job.checkpoint().enabled() && !job.checkpoint().best().key().empty()) {
      return BadInput("checkpoint.best is set, but the task has no evaluation set");
    }
    if (job.has_early_stop()) {
      return BadInput("early_stop is set, but the task has no evaluation set");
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
  if (run_.plan.total_steps() > 0 && job.schedule().warmup_steps() > run_.plan.total_steps()) {
    run_.out.Warn(absl::StrCat("schedule.warmup_steps is ", job.schedule().warmup_steps(),
                               ", but the job has only ",
                               Counted(run_.plan.total_steps(), "step")));
  }
  run_.model = std::move(description);
  return absl::OkStatus();
}

}  // namespace gradsum
