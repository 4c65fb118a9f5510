#include "server/coordinator/update_site.h"

#include "common/base/status.h"
#include "common/config/origins.h"

namespace gradsum {
namespace {

absl::Status CheckOneOptimizer(const v1::Job& job, const v1::Description& task) {
  const bool job_has_one = job.has_optimizer() && !job.optimizer_is_for_tables();
  if (!task.has_own_optimizer()) {
    if (job_has_one) return absl::OkStatus();
    return BadInput("optimizer is required, as in `optimizer: adamw`, unless the task has ",
                    "configure_optimizers");
  }
  if (job_has_one) {
    return BadInput(OriginOf(job, "optimizer"), ": the job has an optimizer, and the task has ",
                    "configure_optimizers; keep one",
                    task.schema().tables().empty() ? "" : ". For tables, write table_optimizer");
  }
  const v1::Schedule& schedule = job.schedule();
  if (!job.has_optimizer() &&
      (schedule.decay() > v1::DECAY_CONSTANT || schedule.warmup_steps() > 0)) {
    return BadInput(OriginOf(job, "schedule"), ": schedule is for the job's optimizer, but the ",
                    "task has its own. Make a scheduler in configure_optimizers, and step it in ",
                    "after_update");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<UpdateSite> ChooseUpdateSite(const v1::Job& job, const v1::Description& task,
                                            bool mode_allows_devices, bool prefers_devices) {
  GRADSUM_RETURN_IF_ERROR(CheckOneOptimizer(job, task));
  std::string need = task.needs_devices();
  if (need.empty() && !job.changed_parameter().empty()) {
    need = "the step changes the trained parameter \"" + job.changed_parameter() + '"';
  }
  if (!mode_allows_devices || job.update() == v1::UPDATE_SHARDS) {
    if (need.empty()) return UpdateSite();
    return BadInput(need, ", so the optimizer must run on the devices. Remove `",
                    mode_allows_devices ? "update: shards" : "consistency", "` from the job");
  }
  if (!need.empty()) return UpdateSite{true, need};
  if (job.update() == v1::UPDATE_DEVICES) return UpdateSite{true, "the job says so"};
  if (job.clip_grad_norm() > 0) return UpdateSite{true, "the job clips"};
  if (prefers_devices) return UpdateSite{true, "they are this host's GPUs"};
  return UpdateSite();
}

}  // namespace gradsum
