#include "server/metrics/metrics_log.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <string>

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "common/base/log.h"
#include "common/base/status.h"

namespace gradsum {
namespace {

using Json = nlohmann::ordered_json;

absl::Status WriteError(const std::filesystem::path& path) {
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path.string()));
}

// Null unless `text` is a record. Avoids ordered_json, which takes quadratic time in the keys.
nlohmann::json Parse(const std::string& text) {
  nlohmann::json line = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  return line.is_object() && line["step"].is_number_integer() ? std::move(line) : nullptr;
}

// Records are in the order of their steps, each with its evaluation after it.
std::pair<int64_t, bool> PlaceOf(nlohmann::json& line) {
  return {line["step"].get<int64_t>(), line["split"] == "eval"};
}

struct Tail {
  std::pair<int64_t, bool> last = {0, false};
  // Where the last whole line ends.
  int64_t end = 0;
};

Tail ReadTail(const std::filesystem::path& path) {
  constexpr int64_t kTailBytes = 16 << 20;
  Tail tail;
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return tail;
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  tail.end = std::max<int64_t>(static_cast<int64_t>(file.tellg()) - kTailBytes, 0);
  file.seekg(tail.end);
  std::vector<std::string> lines;
  for (std::string text; std::getline(file, text) && !file.eof();) {
    tail.end += std::ssize(text) + 1;
    lines.push_back(std::move(text));
  }
  for (; !lines.empty(); lines.pop_back()) {
    if (nlohmann::json line = Parse(lines.back()); !line.is_null()) {
      return {PlaceOf(line), tail.end};
    }
  }
  return tail;
}

// Without O_NONBLOCK, a FIFO that nobody reads would hold up the job.
UniqueFd OpenToAppend(const std::filesystem::path& path) {
  return UniqueFd(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_NONBLOCK | O_CLOEXEC, 0666));
}

}  // namespace

Json ToJson(const Record& record, absl::Time now) {
  Json line;
  line["split"] = record.evaluation ? "eval" : "train";
  if (record.step > 0 || record.at_start) {
    line["step"] = record.step;
    line["epoch"] = record.epoch;
  }
  line["time"] = static_cast<double>(absl::ToUnixMicros(record.time.value_or(now))) / 1e6;
  line["samples"] = record.samples;
  line["workers"] = record.workers;
  if (!record.evaluation) {
    line["lr"] = record.lr;
    line["grad_norm"] = record.grad_norm;
    if (record.loss_scale > 0) line["loss_scale"] = record.loss_scale;
    if (record.batch > 0) {
      line["batch"] = record.batch;
      line["staleness"] = record.staleness;
    }
  }
  if (!record.evaluation || !record.losses.empty()) line["loss"] = record.loss;
  // Appended, since to look a key up takes as long as the line is.
  auto& entries = line.get_ref<Json::object_t&>();
  for (const auto& [name, value] : record.losses) entries.emplace_back("loss/" + name, value);
  for (const auto& [name, value] : record.metrics) entries.emplace_back("metric/" + name, value);
  if (!record.evaluation) {
    const auto to_micros = [](double seconds) { return std::round(seconds * 1e6) / 1e6; };
    line["seconds/data"] = to_micros(record.seconds.data);
    line["seconds/compute"] = to_micros(record.seconds.compute);
    line["seconds/network"] = to_micros(record.seconds.network);
    line["seconds/wait"] = to_micros(record.seconds.wait);
    line["bytes_sent"] = record.bytes_sent;
  }
  if (record.skipped) line["skipped"] = true;
  return line;
}

std::string ToJsonLine(const Record& record, absl::Time now) {
  // dump writes non-finite numbers as null. Escaping all but ASCII keeps out U+2028 and the like,
  // at which some readers split lines.
  return ToJson(record, now)
             .dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) +
         '\n';
}

std::string ToTimelessJson(const Record& record) {
  Json line = ToJson(record, absl::UnixEpoch());
  for (const char* key : {"bytes_sent", "seconds/wait", "seconds/network", "seconds/compute",
                          "seconds/data", "time"}) {
    line.erase(key);
  }
  return line.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

MetricsLog::Cut MetricsLog::FindCut(const std::filesystem::path& path, int64_t steps,
                                    bool evaluation_due,
                                    const std::function<void(const nlohmann::json&)>& visit) {
  Cut cut;
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return cut;
  std::ifstream file(path, std::ios::binary);
  int64_t end = 0;
  for (std::string text; std::getline(file, text) && !file.eof();) {
    end += std::ssize(text) + 1;
    nlohmann::json line = Parse(text);
    if (line.is_null()) continue;
    const int64_t step = cut.last_step = line["step"].get<int64_t>();
    const bool is_evaluation = line["split"] == "eval";
    if (step > steps || (step == steps && evaluation_due && is_evaluation)) continue;
    if (!is_evaluation && step == cut.unbroken_steps + 1) ++cut.unbroken_steps;
    cut.kept_bytes = end;
    visit(line);
  }
  return cut;
}

absl::Status MetricsLog::Complete(const std::filesystem::path& path,
                                  const std::vector<std::string>& lines) {
  if (lines.empty()) return absl::OkStatus();
  const Tail tail = ReadTail(path);
  GRADSUM_ASSIGN_OR_RETURN(MetricsLog log, Open(path, tail.end));
  for (const std::string& text : lines) {
    nlohmann::json line = Parse(text);
    if (line.is_null() || PlaceOf(line) <= tail.last) continue;
    // They come from a worker, so they are written afresh, each as one line.
    log.unwritten_ += Json::parse(text).dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true) + '\n';
  }
  return log.Flush();
}

int64_t MetricsLog::LastStep(const std::filesystem::path& path) {
  return ReadTail(path).last.first;
}

absl::StatusOr<MetricsLog> MetricsLog::Open(const std::filesystem::path& path, int64_t kept_bytes) {
  UniqueFd file = OpenToAppend(path);
  std::error_code ignored;
  if (!file.valid() ||
      (std::filesystem::is_regular_file(path, ignored) && ftruncate(file.get(), kept_bytes) != 0)) {
    return WriteError(path);
  }
  return MetricsLog(path, std::move(file));
}

absl::Status MetricsLog::Append(const Record& record, absl::Time now) {
  unwritten_ += ToJsonLine(record, now);
  return Flush();
}

absl::Status MetricsLog::Flush() {
  while (!unwritten_.empty()) {
    const ssize_t written = write(file_.get(), unwritten_.data(), unwritten_.size());
    if (written < 0) return WriteError(path_);
    unwritten_.erase(0, written);
  }
  RestoreIfDeleted();
  return absl::OkStatus();
}

// The open file still has every line.
void MetricsLog::RestoreIfDeleted() {
  if (struct stat facts = {}; fstat(file_.get(), &facts) != 0 || facts.st_nlink > 0) return;
  std::error_code ignored;
  const bool restored =
      std::filesystem::copy_file(absl::StrCat("/proc/self/fd/", file_.get()), path_, ignored);
  UniqueFd file = OpenToAppend(path_);
  if (!file.valid()) return;
  file_ = std::move(file);
  LogWarning(path_.string() + (restored ? " was deleted, and has been written again"
                                        : " was replaced, so it may lack some records"));
}

}  // namespace gradsum
