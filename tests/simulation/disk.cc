#include "tests/simulation/disk.h"

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include <nlohmann/json.hpp>

namespace gradsum::simulation {
namespace {

// As much of it as the tests look at.
Record Parse(const std::string& text) {
  const auto line = nlohmann::json::parse(text);
  Record record = {
      .evaluation = line.at("split") == "eval", .step = line.at("step"), .epoch = line.at("epoch")};
  record.metrics["seen"] = line.at("metric/seen");
  if (record.evaluation) record.metrics["weights"] = line.at("metric/weights");
  return record;
}

std::pair<int64_t, bool> PlaceOf(const Record& record) { return {record.step, record.evaluation}; }

}  // namespace

void Disk::RewindTo(const TrainingBegins& begins, uint64_t incarnation, Schedule& schedule) {
  const v1::Position& at = begins.position;
  lineage = begins.lineage;
  for (const std::string& line : begins.records) {
    Record record = Parse(line);
    if (!log.empty() && PlaceOf(record) <= PlaceOf(log.back())) continue;
    schedule.Note("recovered records");
    log.push_back(std::move(record));
  }
  std::erase_if(log, [&](const Record& r) {
    return r.step > at.steps() || (r.step == at.steps() && r.evaluation && at.evaluation_due());
  });
  Flush();
  for (auto& [earlier, step] : last_step_kept) step = std::min(step, at.steps());
  last_step_kept[incarnation] = std::numeric_limits<int64_t>::max();
}

void Disk::LoseRecords(Schedule& schedule) {
  const size_t lost = schedule.Below(log.size() - flushed + 1);
  if (lost > 0) schedule.Note("unwritten records");
  log.resize(log.size() - lost);
}

bool Disk::IsRolledBack(const Replica& replica) const {
  return replica.made_in != 0 && replica.buffer > last_step_kept.at(replica.made_in);
}

}  // namespace gradsum::simulation
