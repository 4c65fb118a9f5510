#include "common/base/log.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

namespace gradsum {
namespace {

constexpr char kFromServer[] = "gradsum/from-server";

std::atomic<bool> server_logs = false;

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

void LogInfo(absl::string_view message) {
  // On a terminal, take over the line that a progress bar may be on. It is redrawn below.
  std::string text = isatty(STDERR_FILENO) != 0 ? "\r\x1b[K" : "";
  absl::string_view indent;
  for (const absl::string_view line : absl::StrSplit(message, '\n', absl::SkipEmpty())) {
    absl::StrAppend(&text, indent, Printable(line), "\n");
    indent = "  ";
  }
  std::fputs(text.c_str(), stderr);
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
  if (status.ok()) return 0;
  const bool stopped = absl::IsCancelled(status);
  (status.GetPayload(kFromServer) ? LogStatus : LogInfo)(
      absl::StrCat(stopped ? "" : "error: ", status.message()));
  if (stopped) return kStoppedEarlyExitCode;
  return absl::IsInvalidArgument(status) ? kBadInputExitCode : 1;
}

}  // namespace gradsum
