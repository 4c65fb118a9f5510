#include "tests/end_to_end/harness/job.h"

#include <sstream>

namespace gradsum::test {
namespace {

std::string Entries(const Settings& settings) {
  std::ostringstream entries;
  const char* separator = "";
  for (const auto& [key, value] : settings) {
    const char* quote = key == "match" ? "\"" : "";
    entries << separator << key << ": " << quote << value << quote;
    separator = ", ";
  }
  return entries.str();
}

}  // namespace

double NumberIn(const Settings& settings, const std::string& key, double fallback) {
  return settings.contains(key) ? std::stod(settings.at(key)) : fallback;
}

Job TaggerJob() {
  return {.task = "tagger", .args = {.samples = 37, .eval_samples = 31}, .batch_size = 12};
}

std::string ToYaml(const Job& job) {
  std::ostringstream yaml;
  yaml << std::boolalpha << "task: " << job.task << "\nargs:\n  gate: \".\"\n";
  for (const auto& [name, knob] : kKnobNames) {
    if (job.args.*knob != Knobs().*knob) yaml << "  " << name << ": " << job.args.*knob << "\n";
  }
  yaml << "batch_size: " << job.batch_size << "\n";
  yaml << (job.steps > 0 ? "steps: " : "epochs: ") << (job.steps > 0 ? job.steps : job.epochs);
  yaml << "\nseed: " << job.seed << "\n";
  yaml << "shuffle: " << job.shuffle << "\n";
  yaml << "drop_last: " << job.drop_last << "\n";
  if (!job.optimizer.empty()) yaml << "optimizer:\n";
  for (const auto& [key, value] : job.optimizer) yaml << "  " << key << ": " << value << "\n";
  if (!job.groups.empty()) yaml << "  groups:\n";
  for (const Settings& group : job.groups) yaml << "    - {" << Entries(group) << "}\n";
  if (!job.schedule.empty()) yaml << "schedule: {" << Entries(job.schedule) << "}\n";
  if (job.clip_grad_norm > 0) yaml << "clip_grad_norm: " << job.clip_grad_norm << "\n";
  // The check would meet a gate before training does.
  if (job.args.gate_from != kNever || job.args.gate_after != kNever) yaml << "verify: false\n";
  return yaml.str() + job.more;
}

}  // namespace gradsum::test
