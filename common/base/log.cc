#include "common/base/log.h"

#include <unistd.h>

#include <atomic>
#include <map>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "common/base/background_writer.h"

namespace gradsum {
namespace {

constexpr char kFromServer[] = "gradsum/from-server";

// How long a message may take to get out before its caller goes on, or its process ends.
constexpr absl::Duration kPatience = absl::Milliseconds(200);
constexpr absl::Duration kPatienceAtExit = absl::Seconds(5);

std::atomic<bool> server_logs = false;

struct ShownPaths {
  absl::Mutex mutex;
  std::map<std::string, std::string> names ABSL_GUARDED_BY(mutex);
};

ShownPaths& TheShownPaths() {
  static auto* const paths = new ShownPaths;
  return *paths;
}

}  // namespace

std::string Printable(absl::string_view text) {
  std::string printable;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    // U+0080 to U+009F are control characters too, and U+009B starts an escape sequence.
    if (c == '\xc2' && i + 1 < text.size() && (text[i + 1] & 0xe0) == 0x80) {
      absl::StrAppendFormat(&printable, "\\u%04x", static_cast<unsigned char>(text[++i]));
    } else if (absl::ascii_iscntrl(c)) {
      absl::StrAppendFormat(&printable, "\\x%02x", c);
    } else {
      printable += c;
    }
  }
  return printable;
}

void ShowPathAs(const std::string& actual, const std::string& shown) {
  ShownPaths& paths = TheShownPaths();
  absl::MutexLock lock(&paths.mutex);
  paths.names[actual] = shown;
}

std::string WithShownPaths(absl::string_view text) {
  ShownPaths& paths = TheShownPaths();
  absl::MutexLock lock(&paths.mutex);
  return absl::StrReplaceAll(text, paths.names);
}

void LogInfo(absl::string_view message) {
  // On a terminal, take over the line that a progress bar may be on. It is redrawn below.
  std::string text = isatty(STDERR_FILENO) != 0 ? "\r\x1b[K" : "";
  absl::string_view indent;
  for (const absl::string_view line :
       absl::StrSplit(WithShownPaths(message), '\n', absl::SkipEmpty())) {
    absl::StrAppend(&text, indent, Printable(line), "\n");
    indent = "  ";
  }
  // Both streams often go to one place, where their lines should keep their order.
  BackgroundWriter::ForStdout().Await(kPatience);
  BackgroundWriter::ForStderr().PostText(STDERR_FILENO, std::move(text));
  BackgroundWriter::ForStderr().Await(kPatience);
}

void LogWarning(absl::string_view message) { LogInfo(absl::StrCat("warning: ", message)); }

void LogStatus(absl::string_view message) {
  if (!server_logs) LogInfo(message);
}

void LeaveLoggingToServer() { server_logs = true; }

absl::Status MarkAsFromServer(absl::Status status) {
  status.SetPayload(kFromServer, {});
  return status;
}

int ReportExit(const absl::Status& status) {
  const bool stopped = absl::IsCancelled(status);
  if (!status.ok()) {
    (status.GetPayload(kFromServer) ? LogStatus : LogInfo)(
        absl::StrCat(stopped ? "" : "error: ", status.message()));
  }
  BackgroundWriter::ForStdout().Await(kPatienceAtExit);
  BackgroundWriter::ForStderr().Await(kPatienceAtExit);
  if (status.ok()) return 0;
  if (stopped) return kStoppedEarlyExitCode;
  return absl::IsInvalidArgument(status) ? kBadInputExitCode : 1;
}

}  // namespace gradsum
