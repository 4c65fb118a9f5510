#include "common/config/job_file.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include "common/base/input_error.h"
#include "common/base/status.h"
#include "common/config/home.h"
#include "common/config/init_section.h"
#include "common/config/overrides.h"
#include "common/config/scalar.h"
#include "common/config/sections.h"
#include "common/config/setting.h"
#include "common/config/suggest.h"
#include "common/config/yaml_reader.h"

namespace gradsum {
namespace {

// Small enough that products with a dataset's size or steps don't overflow.
constexpr uint64_t kMaxCount = std::numeric_limits<int32_t>::max();

// What to write in a job file in place of the keys that other trainers have.
struct Advice {
  // Separated by spaces.
  const char* keys;
  const char* text;
};

constexpr Advice kAdvice[] = {
    {"lr learning_rate", R"(did you mean "lr" under "optimizer"?)"},
    {"weight_decay momentum betas adam_beta1 adam_beta2 adam_epsilon optim",
     "the optimizer and its settings go under \"optimizer\", as in "
     "`optimizer: {name: adamw, weight_decay: 0.1}`"},
    {"warmup_steps warmup_ratio warmup_epochs lr_scheduler lr_scheduler_type",
     "write `schedule: {name: cosine, warmup_steps: N}`, or another schedule's name"},
    {"gradient_accumulation_steps accumulate_grad_batches grad_accum_steps accumulation_steps "
     "micro_batch_size",
     "set \"batch_size\" to the samples of one update. A device that can't hold its part takes "
     "several passes by itself, and \"group_size\" fixes their size"},
    {"per_device_train_batch_size per_gpu_train_batch_size train_micro_batch_size_per_gpu",
     "set \"batch_size\" to the samples of one update, over all devices"},
    {"eval_steps eval_strategy evaluation_strategy val_check_interval eval_interval",
     "write `evaluation: {every_steps: N}`; without it, evaluation runs after each epoch"},
    {"check_val_every_n_epoch validation_freq", "write `evaluation: {every_epochs: N}`"},
    {"eval_batch_size per_device_eval_batch_size validation_batch_size",
     "leave it out, as evaluation fits its passes to the devices. To average the values of whole "
     "batches, write `evaluation: {batch_size: N}`"},
    {"eval_on_start num_sanity_val_steps", "write `evaluation: {at_start: true}`"},
    {"early_stopping early_stopping_patience patience",
     "write `early_stop: {min: loss, patience: N}`, or max"},
    {"save_steps save_strategy save_total_limit checkpoint_steps",
     "write `checkpoint: {every_steps: N, keep: K}`"},
    {"metric_for_best_model load_best_model_at_end greater_is_better monitor",
     "write `checkpoint: {best: {max: NAME}}`, or min"},
    {"logging_steps log_every_n_steps log_interval", "every step is logged, so leave it out"},
    {"max_grad_norm gradient_clip_val gradient_clipping grad_clip",
     R"(did you mean "clip_grad_norm"?)"},
    {"fp16 bf16 amp mixed_precision", "write `precision: bf16` or `precision: fp16`"},
    {"num_workers dataloader_num_workers", "pass --loaders on the command line"},
    {"output_dir default_root_dir work_dir", "pass --out on the command line"},
    {"devices gpus accelerator", "pass --gpus or --cpus on the command line"},
    {"resume resume_from_checkpoint", "a run resumes by itself when it is given the same --out"},
};

void RefuseIfForeign(const Setting& entry) {
  for (const Advice& advice : kAdvice) {
    for (const absl::string_view key : absl::StrSplit(advice.keys, ' ')) {
      if (key != entry.key) continue;
      RefuseAt(entry.origin, absl::StrCat("unknown key \"", key, "\"; ", advice.text));
    }
  }
}

void ReadLength(const Setting& root, v1::Job& job) {
  const Setting* epochs = root.Find("epochs");
  const Setting* steps = root.Find("steps");
  if (epochs != nullptr && steps != nullptr) {
    steps->Refuse(absl::StrCat("can't be used with epochs (", epochs->origin, "); keep one"));
  }
  if (epochs != nullptr) {
    job.set_epochs(epochs->Whole(1, kMaxCount));
  } else if (steps != nullptr) {
    job.set_steps(steps->Whole(1));
  } else {
    RefuseAt(root.origin, "epochs or steps is required, as in `epochs: 5`");
  }
}

// In the order of v1::Precision and v1::Wire, from 1.
std::vector<std::string> PrecisionNames() { return {"fp32", "bf16", "fp16"}; }
std::vector<std::string> WireNames() { return {"fp32", "bf16", "int8"}; }
// In the order of v1::Update, from 0.
std::vector<std::string> UpdateNames() { return {"auto", "devices", "shards"}; }

template <typename Enum>
Enum ReadChoice(const Setting& setting, const std::vector<std::string>& names) {
  const auto found = std::ranges::find(names, setting.Text());
  if (found == names.end()) {
    setting.Refuse(
        absl::StrCat("can't be \"", setting.Text(), "\"; ", Suggest(setting.Text(), names)));
  }
  return static_cast<Enum>(1 + (found - names.begin()));
}

void ReadEitherOptimizer(const Setting& root, v1::Job& job) {
  const Setting* for_all = root.Find("optimizer");
  const Setting* for_tables = root.Find("table_optimizer");
  if (for_all != nullptr && for_tables != nullptr) {
    for_tables->Refuse(absl::StrCat("can't be used with optimizer (", for_all->origin,
                                    "), which trains the tables too. Keep table_optimizer only if "
                                    "the task has configure_optimizers"));
  }
  if (for_all == nullptr && for_tables == nullptr) return;
  *job.mutable_optimizer() = ReadOptimizer(for_all != nullptr ? *for_all : *for_tables);
  job.set_optimizer_is_for_tables(for_tables != nullptr);
}

// The job must have its `consistency` already.
void ReadUpdate(const Setting& update, v1::Job& job) {
  job.set_update(static_cast<v1::Update>(update.Choice(UpdateNames())));
  if (job.update() == v1::UPDATE_DEVICES &&
      job.consistency().mode() != v1::Consistency::MODE_SYNC) {
    update.Refuse(
        "can't be devices in async or local mode, where the shards make the updates; leave it "
        "out, or use `consistency: sync`");
  }
}

// The job must have its `batch_size` and `consistency` already.
void ReadStreamShards(const Setting& shards, v1::Job& job) {
  constexpr uint64_t kMostShards = 1 << 16;
  job.set_stream_shards(shards.Whole(1, kMostShards));
  if (job.batch_size() % job.stream_shards() != 0) {
    shards.Refuse(absl::StrCat("must divide batch_size, which is ", job.batch_size(),
                               ", as each batch takes an equal part from each shard"));
  }
  if (job.consistency().mode() != v1::Consistency::MODE_SYNC) {
    shards.Refuse("can't be used in async or local mode; leave it out, or use `consistency: sync`");
  }
}

v1::Job ReadJob(Setting root, const std::vector<std::string>& overrides) {
  if (root.kind != Setting::Kind::kMap) root.MustBe("a map of `key: value` lines");
  ApplyOverrides(overrides, root);
  root.NameChildren();
  for (const Setting& entry : root.children) RefuseIfForeign(entry);
  root.Allow(JobKeys());

  v1::Job job;
  job.set_task(root.Require("task", "classify").Text());
  ReadArgs(root.Section("args"), job);
  job.set_batch_size(root.Require("batch_size", "128").Whole(1, kMaxCount));
  ReadLength(root, job);
  if (const Setting* seed = root.Find("seed")) {
    job.set_seed(seed->Whole(0, std::numeric_limits<uint64_t>::max()));
  }
  job.set_shuffle(root.BoolOr("shuffle", true));
  job.set_drop_last(root.BoolOr("drop_last", false));
  ReadEitherOptimizer(root, job);
  *job.mutable_schedule() = ReadSchedule(root.Section("schedule"));
  job.set_clip_grad_norm(root.RealOr("clip_grad_norm", Range::kNonNegative, 0));
  if (const Setting* size = root.Find("group_size")) job.set_group_size(size->Whole(1, kMaxCount));
  job.set_precision(v1::PRECISION_FP32);
  job.set_wire(v1::WIRE_FP32);
  job.mutable_consistency()->set_mode(v1::Consistency::MODE_SYNC);
  if (const Setting* precision = root.Find("precision")) {
    job.set_precision(ReadChoice<v1::Precision>(*precision, PrecisionNames()));
  }
  if (const Setting* wire = root.Find("wire")) {
    job.set_wire(ReadChoice<v1::Wire>(*wire, WireNames()));
  }
  if (const Setting* init = root.Find("init")) ReadInit(*init, job);
  *job.mutable_checkpoint() = ReadCheckpointing(root.Section("checkpoint"));
  job.set_deterministic(root.BoolOr("deterministic", false));
  job.set_skips_check(!root.BoolOr("verify", true));
  if (const Setting* consistency = root.Find("consistency")) ReadConsistency(*consistency, job);
  if (const Setting* update = root.Find("update")) ReadUpdate(*update, job);
  if (const Setting* shards = root.Find("stream_shards")) ReadStreamShards(*shards, job);
  if (const Setting* evaluation = root.Find("evaluation")) {
    *job.mutable_evaluation() = ReadEvaluation(*evaluation);
  }
  if (const Setting* stop = root.Find("early_stop")) {
    *job.mutable_early_stop() = ReadEarlyStop(*stop);
  }
  job.set_step_timeout_minutes(root.RealOr("step_timeout_minutes", Range::kNonNegative, 30));
  const Setting* skipped = root.Find("max_skipped");
  job.set_max_skipped(skipped != nullptr ? skipped->Whole(0, kMaxCount) : 5);
  for (const Setting& entry : root.children) (*job.mutable_origins())[entry.key] = entry.origin;
  return job;
}

}  // namespace

std::vector<std::string> JobKeys() {
  return absl::StrSplit(
      "task args batch_size epochs steps seed shuffle drop_last optimizer schedule clip_grad_norm "
      "group_size precision init checkpoint deterministic wire consistency verify "
      "step_timeout_minutes max_skipped update table_optimizer evaluation early_stop "
      "stream_shards",
      ' ');
}

absl::StatusOr<v1::Job> LoadJob(const std::filesystem::path& path,
                                const std::vector<std::string>& overrides) {
  const std::filesystem::path file = ExpandHome(path);
  try {
    v1::Job job = ReadJob(ReadYamlFile(file), overrides);
    job.set_folder(std::filesystem::canonical(std::filesystem::absolute(file).parent_path()));
    return job;
  } catch (const InputError& error) {
    return BadInput(error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    return BadInput(Label(file), ": can't find its folder: ", error.code().message());
  }
}

std::string JobToYaml(const v1::Job& job) {
  std::string yaml = absl::StrCat(kWrittenJobMark, Label(job.folder()), "\n");
  const auto add = [&](const char* key, const absl::AlphaNum& value) {
    absl::StrAppend(&yaml, key, ": ", value, "\n");
  };
  add("task", FormatString(job.task()));
  absl::StrAppend(&yaml, "args:", ArgsToYaml(job));
  add("batch_size", job.batch_size());
  if (job.epochs() > 0) add("epochs", job.epochs());
  if (job.steps() > 0) add("steps", job.steps());
  add("seed", job.seed());
  add("shuffle", job.shuffle() ? "true" : "false");
  add("drop_last", job.drop_last() ? "true" : "false");
  if (job.stream_shards() > 0) add("stream_shards", job.stream_shards());
  absl::StrAppend(&yaml, job.optimizer_is_for_tables() ? "table_optimizer:" : "optimizer:",
                  job.has_optimizer() ? OptimizerToYaml(job.optimizer()) : " null\n");
  add("update", UpdateNames().at(job.update()));
  absl::StrAppend(&yaml, "schedule:", ScheduleToYaml(job.schedule()));
  add("clip_grad_norm", FormatNumber(job.clip_grad_norm()));
  add("group_size", job.group_size() > 0 ? absl::StrCat(job.group_size()) : "null");
  add("precision", PrecisionNames().at(job.precision() - 1));
  add("wire", WireNames().at(job.wire() - 1));
  add("init", InitToYaml(job.init(), job.init_options()));
  absl::StrAppend(&yaml, "evaluation:", EvaluationToYaml(job));
  absl::StrAppend(&yaml, "early_stop:", EarlyStopToYaml(job));
  absl::StrAppend(&yaml, "checkpoint:", CheckpointingToYaml(job.checkpoint()));
  add("deterministic", job.deterministic() ? "true" : "false");
  add("verify", job.skips_check() ? "false" : "true");
  add("step_timeout_minutes", FormatNumber(job.step_timeout_minutes()));
  add("max_skipped", job.max_skipped());
  absl::StrAppend(&yaml, "consistency:", ConsistencyToYaml(job.consistency()));
  return yaml;
}

}  // namespace gradsum
