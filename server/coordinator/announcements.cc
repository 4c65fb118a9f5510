#include "server/coordinator/announcements.h"

#include <algorithm>
#include <set>
#include <string>

#include <absl/strings/str_cat.h>

#include "common/base/text.h"
#include "common/codec/wire_formats.h"
#include "common/config/consistency.h"
#include "common/layout/layout.h"
#include "common/layout/tensor_spec.h"

namespace gradsum {
namespace {

std::string WhatIsLeft(const RunState& run) {
  if (run.plan.total_steps() == 0) {
    return Counted(run.stopped ? 0 : run.plan.total_epochs() - run.plan.EpochsDone(run.steps),
                   run.steps > 0 ? "more epoch" : "epoch");
  }
  return Counted(run.stopped ? 0 : std::max<int64_t>(run.plan.total_steps() - run.steps, 0),
                 run.steps > 0 ? "more step" : "step");
}

}  // namespace

void AnnounceTraining(const Scheduling& parts, const ConsistencyPolicy& policy,
                      const std::vector<MemberId>& workers, const v1::Position& position,
                      std::vector<std::string> records) {
  RunState& run = parts.run;
  const int shards = run.options.shards;
  int64_t parameters = 0;
  for (const v1::TensorSpec& spec : run.partition.schema().parameters()) {
    parameters += ElementCount(spec);
  }
  for (const v1::Table& table : run.partition.schema().tables()) {
    parameters += table.frozen() ? 0 : ElementCount(table.tensor());
  }
  run.out.Say(absl::StrCat("training ", Counted(parameters, "parameter"), " for ", WhatIsLeft(run),
                           " on ", Counted(std::ssize(parts.members.DevicesOf(workers)), "device"),
                           " in ", Counted(std::ssize(workers), "worker"), ", with ",
                           Counted(shards, "shard")));
  run.out.Say(run.updates_on_devices()
                  ? "the optimizer runs on the devices, because " + run.update_reason
                  : "the optimizer runs on the shards");
  if (run.stopped) {
    run.out.Say("the job has stopped early. To train on, resume it with --allow-change task");
  }
  std::set<std::string> hosts;
  for (const MemberId id : workers) hosts.insert(parts.members.workers.at(id).host);
  if (std::ssize(hosts) > shards) {
    run.out.Say(absl::StrCat("note: ", hosts.size(), " hosts share the links of ",
                             Counted(shards, "shard"), ". If the network limits the step, this ",
                             "can be slower than all-reduce; run one shard for each worker"));
  }
  const bool lossy_wire = FormatOf(run.job.wire()) != Format::kFloat32;
  if (lossy_wire) {
    run.out.Say(
        "note: the job's wire format rounds gradients and weights, so the result is close to one "
        "device's, but not equal to it");
  }
  policy.Explain(parts, workers);
  const Bottleneck::Facts facts = {
      .shards = shards,
      .lossy_wire = lossy_wire,
      .clips = policy.ShardSetup(run.job).clips() && !run.updates_on_devices(),
      .local = HasLocalSteps(run.job)};
  run.out.Add(TrainingBegins{run.plan.total_steps(), run.plan.total_epochs(), position, facts,
                             run.model.value_or(v1::Description()), run.plan.evaluation(),
                             run.lineage, std::move(records)});
}

void ExplainBatchNormCost(const v1::Report& total, Outbox& out) {
  const int exchanges = total.exchanges() - (total.gathered() ? 1 : 0);
  if (exchanges > 0 && out.IsNew("exchanges")) {
    out.Say(absl::StrCat("BatchNorm uses the whole batch's statistics, which takes ", exchanges,
                         " exchanges a step. With group_size it would take none"));
  }
  if (total.ran_uncompiled() && out.IsNew("uncompiled")) {
    out.Say(
        "note: torch.compile is off in training, as compiled BatchNorm can't use the whole batch's "
        "statistics; to keep it on, set group_size in the job");
  }
}

}  // namespace gradsum
