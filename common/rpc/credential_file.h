#pragma once

#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace gradsum {

struct CredentialFile {
  // For messages: "--tls-ca ca.pem".
  std::string origin;
  std::string text;
};

// Takes off what editors and shells add: a byte order mark, UTF-16 and surrounding white space.
std::string CleanCredentialText(const std::string& bytes);

// Reads and cleans the file or pipe that `flag` names. Errors are kInvalidArgument.
absl::StatusOr<CredentialFile> ReadCredentialFile(absl::string_view flag, const std::string& path);

}  // namespace gradsum
