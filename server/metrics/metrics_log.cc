#include "server/metrics/metrics_log.h"

#include <cerrno>
#include <string>

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

namespace gradsum {
namespace {

using Json = nlohmann::ordered_json;

absl::Status WriteError(const std::filesystem::path& path) {
  // A stream that had already failed makes no system call, and must not be reported as OK.
  const int error = errno != 0 ? errno : EIO;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot write ", path.string()));
}

// Up to the end of the last whole line that is to stay.
uintmax_t BytesToKeep(const std::filesystem::path& path, int64_t steps, bool evaluation_due) {
  std::ifstream file(path, std::ios::binary);
  uintmax_t read = 0;
  uintmax_t kept = 0;
  for (std::string text; std::getline(file, text) && !file.eof();) {
    read += text.size() + 1;
    Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!line.is_object() || !line["step"].is_number()) continue;
    if (line["step"] > steps ||
        (line["step"] == steps && evaluation_due && line["split"] == "eval")) {
      break;
    }
    kept = read;
  }
  return kept;
}

}  // namespace

std::string ToJsonLine(const Record& record, absl::Time now) {
  Json line;
  line["split"] = record.evaluation ? "eval" : "train";
  if (record.step > 0) {
    line["step"] = record.step;
    line["epoch"] = record.epoch;
  }
  line["time"] = static_cast<double>(absl::ToUnixMicros(now)) / 1e6;
  line["samples"] = record.samples;
  line["workers"] = record.workers;
  if (!record.evaluation) {
    line["lr"] = record.lr;
    line["grad_norm"] = record.grad_norm;
    if (record.loss_scale > 0) line["loss_scale"] = record.loss_scale;
  }
  line["loss"] = record.loss;
  for (const auto& [name, value] : record.losses) line["loss/" + name] = value;
  for (const auto& [name, value] : record.metrics) line["metric/" + name] = value;
  if (record.skipped) line["skipped"] = true;
  // dump writes non-finite numbers as null. Escaping all but ASCII keeps out U+2028 and the like,
  // at which some readers split lines.
  return line.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) +
         '\n';
}

absl::StatusOr<MetricsLog> MetricsLog::Open(const std::filesystem::path& path, int64_t steps,
                                            bool evaluation_due) {
  MetricsLog log(path);
  if (!log.file_) return WriteError(path);
  std::error_code error;
  if (std::filesystem::is_regular_file(path, error)) {
    std::filesystem::resize_file(path, BytesToKeep(path, steps, evaluation_due), error);
  }
  if (error) return WriteError(path);
  return log;
}

absl::Status MetricsLog::Append(const Record& record, absl::Time now) {
  const std::string line = ToJsonLine(record, now);
  errno = 0;
  file_ << line << std::flush;
  return file_ ? absl::OkStatus() : WriteError(path_);
}

}  // namespace gradsum
