#include "common/config/job_changes.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include <absl/strings/str_cat.h>
#include <google/protobuf/util/message_differencer.h>
#include <nlohmann/json.hpp>

#include "common/base/log.h"
#include "common/config/job_file.h"
#include "common/config/json_values.h"
#include "common/config/yaml_reader.h"

namespace gradsum {
namespace {

using Json = nlohmann::json;

// The job without the keys that may change, and without the args, which are compared by value.
v1::Job FixedFields(v1::Job job) {
  job.clear_epochs();
  job.clear_steps();
  job.clear_checkpoint();
  job.clear_deterministic();
  job.set_wire(v1::WIRE_FP32);
  job.clear_skips_check();
  job.clear_unfrozen();
  job.mutable_consistency()->clear_max_staleness();
  job.clear_folder();
  job.clear_origins();
  job.clear_step_timeout_minutes();
  job.clear_max_skipped();
  job.clear_update();
  job.clear_changed_parameter();
  job.clear_early_stop();
  // When evaluation runs is free, but its batch size decides its values.
  const int64_t evaluation_batch = job.evaluation().batch_size();
  job.clear_evaluation();
  job.mutable_evaluation()->set_batch_size(evaluation_batch);
  // The file may move. Workers compare its contents.
  if (!job.init().empty()) job.set_init("a file");
  job.clear_args_json();
  return job;
}

// Going through the job file's text gives the keys and values that the user knows.
Json FixedKeys(const v1::Job& job) {
  Json keys = ToJson(ReadYamlValue(JobToYaml(FixedFields(job)), "job"));
  for (Json* map : {&keys["evaluation"], &keys}) {
    std::erase_if(map->get_ref<Json::object_t&>(),
                  [](const auto& entry) { return entry.second.is_null(); });
  }
  if (!job.args_json().empty()) keys["args"] = Json::parse(job.args_json());
  return keys;
}

// A group's setting that follows the optimizer's own in both jobs is no change in itself.
void DropInheritedSettings(Json& before, Json& now) {
  for (size_t group = 0; group < std::max(before["groups"].size(), now["groups"].size()); ++group) {
    std::set<std::string> own;
    std::vector<Json*> sides;
    for (Json* optimizer : {&before, &now}) {
      if (group >= optimizer->at("groups").size()) continue;
      sides.push_back(&optimizer->at("groups")[group]);
      for (const auto& [key, value] : sides.back()->items()) {
        if (value != optimizer->value(key, Json())) own.insert(key);
      }
    }
    for (Json* settings : sides) {
      std::erase_if(settings->get_ref<Json::object_t&>(),
                    [&](const auto& entry) { return !own.contains(entry.first); });
    }
  }
}

// A list of plain values, such as `betas`, reads better whole.
bool IsListOfMaps(const Json& value) {
  return value.is_array() &&
         std::all_of(value.begin(), value.end(), [](const Json& item) { return item.is_object(); });
}

// A null pointer stands for a key that is not set.
void Compare(const std::string& name, const Json* before, const Json* now,
             std::vector<JobChange>& changes) {
  const bool both = before != nullptr && now != nullptr;
  if (both && *before == *now) return;
  if (both && ((before->is_object() && now->is_object()) ||
               (IsListOfMaps(*before) && IsListOfMaps(*now)))) {
    std::map<std::string, std::pair<const Json*, const Json*>> children;
    for (const auto& child : before->items()) children[child.key()].first = &child.value();
    for (const auto& child : now->items()) children[child.key()].second = &child.value();
    for (const auto& [key, values] : children) {
      Compare(absl::StrCat(name, name.empty() ? "" : ".", Printable(key)), values.first,
              values.second, changes);
    }
    return;
  }
  const auto show = [](const Json* value) {
    return value != nullptr ? FormatValue(*value) : "not set";
  };
  changes.push_back({name, absl::StrCat(name, " was ", show(before), " and is now ", show(now))});
}

// Catches a field that the job file's text doesn't show.
std::vector<JobChange> ChangedFields(const v1::Job& before, const v1::Job& now) {
  std::string report;
  {
    google::protobuf::util::MessageDifferencer differencer;
    differencer.ReportDifferencesToString(&report);
    differencer.Compare(FixedFields(before), FixedFields(now));
  }
  if (report.empty()) return {};
  return {{.text = report}};
}

}  // namespace

std::vector<JobChange> IncompatibleChanges(const v1::Job& before, const v1::Job& now) {
  Json keys_before = FixedKeys(before);
  Json keys_now = FixedKeys(now);
  for (const char* key : {"optimizer", "table_optimizer"}) {
    if (keys_before.contains(key) && keys_now.contains(key)) {
      DropInheritedSettings(keys_before[key], keys_now[key]);
    }
  }
  std::vector<JobChange> changes;
  Compare("", &keys_before, &keys_now, changes);
  return changes.empty() ? ChangedFields(before, now) : changes;
}

}  // namespace gradsum
