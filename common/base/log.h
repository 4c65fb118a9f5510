#pragma once

#include <string>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

namespace gradsum {

// Escapes control characters, so that a name or path can't start a line or drive the terminal.
std::string Printable(absl::string_view text);

// Each writes one message to standard error, whole, from any thread. Control characters are
// escaped, and further lines of a message are indented so that none can pass for another message.
// If nothing reads the stream, the message waits and the caller goes on.
void LogInfo(absl::string_view message);
void LogWarning(absl::string_view message);

// From now on messages call the path `actual` by the name `shown`, as WithShownPaths does.
void ShowPathAs(const std::string& actual, const std::string& shown);
std::string WithShownPaths(absl::string_view text);

// Like LogInfo, for what a process says about its own part in the job.
void LogStatus(absl::string_view message);

// For a process that shares its output with the server, which says it all: turns off LogStatus,
// and errors that were marked as coming from the server.
void LeaveLoggingToServer();
absl::Status MarkAsFromServer(absl::Status status);

inline constexpr int kBadInputExitCode = 2;
inline constexpr int kStoppedEarlyExitCode = 3;

// Logs `status` if it is an error, and returns the exit code for it.
int ReportExit(const absl::Status& status);

}  // namespace gradsum
