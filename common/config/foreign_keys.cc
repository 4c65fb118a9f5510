#include "common/config/foreign_keys.h"

#include <absl/strings/str_split.h>

namespace gradsum {
namespace {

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
    {"eval_steps eval_strategy evaluation_strategy val_check_interval check_val_every_n_epoch "
     "eval_interval eval_batch_size per_device_eval_batch_size",
     "evaluation runs after each epoch and at the end, and has no settings"},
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

}  // namespace

const char* AdviceOnForeignKey(std::string_view key) {
  for (const Advice& advice : kAdvice) {
    for (const absl::string_view known : absl::StrSplit(advice.keys, ' ')) {
      if (key == std::string_view(known.data(), known.size())) return advice.text;
    }
  }
  return nullptr;
}

}  // namespace gradsum
