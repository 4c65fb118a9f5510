#include "server/metrics/trace_file.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <string_view>

#include <nlohmann/json.hpp>

#include "common/base/status.h"
#include "common/protocol/timeline.h"

namespace gradsum {
namespace {

using nlohmann::json;

constexpr std::string_view kStart = "[\n{\"args\":{\"name\":";

json Naming(const char* what, size_t process, size_t lane, const std::string& name) {
  return {{"ph", "M"}, {"name", what}, {"pid", process}, {"tid", lane}, {"args", {{"name", name}}}};
}

}  // namespace

TraceFile::TraceFile(const std::filesystem::path& path)
    : path_(path), start_(SteadyNanos()), file_(path) {}

absl::StatusOr<std::unique_ptr<TraceFile>> TraceFile::Create(const std::filesystem::path& path) {
  // A slip such as `--trace job.yaml` must lose nothing.
  if (std::error_code ignored; std::filesystem::is_regular_file(path, ignored)) {
    std::string start(kStart.size(), '\0');
    start.resize(std::ifstream(path).read(start.data(), std::ssize(start)).gcount());
    if (!start.empty() && start != "[]" && start != kStart) {
      return BadInput("--trace ", path.string(), " exists and is not a trace; choose another file");
    }
  }
  std::unique_ptr<TraceFile> trace(new TraceFile(path));
  trace->file_ << '[';
  if (const absl::Status status = trace->Finish(); !status.ok()) {
    return BadInput("--trace: ", status.message());
  }
  return trace;
}

absl::Status TraceFile::Add(const std::string& process, const v1::Spans& spans, int64_t now) {
  if (ended_) return absl::OkStatus();
  // In doubles, since a peer's numbers may be anything.
  const double offset = static_cast<double>(now - start_) - static_cast<double>(spans.sent_at());
  const auto [entry, is_new] =
      processes_.try_emplace(process, Process{processes_.size() + 1, offset});
  Process& from = entry->second;
  if (is_new) Write(Naming("process_name", from.id, 0, process));
  from.offset = std::min(from.offset, offset);
  const auto micros = [&](int64_t time) {
    return std::round((static_cast<double>(time) + from.offset) / 1e3);
  };
  std::map<Lane*, double> ends;
  for (const v1::Span& span : spans.spans()) {
    Lane& lane = from.lanes[span.lane()];
    if (lane.id == 0) {
      // Viewers take a thread's number to be unique among all processes.
      lane.id = ++lanes_;
      Write(Naming("thread_name", from.id, lane.id, span.lane()));
    }
    // Perfetto drops a span that crosses another, as it would when the offset has just shrunk.
    const double begin = std::max(micros(span.begin()), lane.end);
    const double end = std::max(micros(span.end()), begin);
    ends[&lane] = std::max(ends[&lane], end);
    Write({{"ph", "X"},
           {"name", span.name()},
           {"pid", from.id},
           {"tid", lane.id},
           {"ts", begin},
           {"dur", end - begin}});
  }
  for (const auto& [lane, end] : ends) lane->end = end;
  absl::Status status = Finish();
  ended_ = !status.ok();
  return status;
}

void TraceFile::Write(const json& event) {
  const std::string text =
      event.dump(-1, ' ', /*ensure_ascii=*/true, json::error_handler_t::replace);
  file_ << (bytes_ == 0 ? "\n" : ",\n") << text;
  bytes_ += std::ssize(text) + 2;
}

// The next event is written over the closing bracket.
absl::Status TraceFile::Finish() {
  if (!(file_ << ']').seekp(-1, std::ios::cur)) {
    return absl::ErrnoToStatus(errno, "can't write " + path_.string());
  }
  if (bytes_ < kMostBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat(path_.string(), " has reached ", kMostBytes >> 20, " MiB"));
}

}  // namespace gradsum
