#include "common/rpc/credential_file.h"

#include <cerrno>
#include <cstring>
#include <fstream>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "common/base/status.h"
#include "common/config/home.h"

namespace gradsum {
namespace {

// Room for a distribution's whole bundle of CAs.
constexpr std::streamsize kMaxFileMebibytes = 1;
constexpr std::streamsize kMaxFileBytes = kMaxFileMebibytes << 20;

// A secret that was given in place of its file's path must not be repeated in the error.
bool MayBeASecret(absl::string_view path) {
  return absl::StrContains(path, "-----BEGIN") ||
         (path.size() >= 16 && path.find_first_of("/.") == absl::string_view::npos);
}

// Windows PowerShell's `>` writes UTF-16. Anything but ASCII in that form is left as it is.
std::string NarrowUtf16(const std::string& bytes) {
  if (!bytes.starts_with("\xff\xfe") || bytes.size() % 2 != 0) return bytes;
  std::string narrow;
  for (size_t i = 2; i < bytes.size(); i += 2) {
    if (bytes[i + 1] != '\0') return bytes;
    narrow += bytes[i];
  }
  return narrow;
}

}  // namespace

std::string CleanCredentialText(const std::string& bytes) {
  const std::string narrow = NarrowUtf16(bytes);
  return std::string(absl::StripAsciiWhitespace(absl::StripPrefix(narrow, "\xef\xbb\xbf")));
}

absl::StatusOr<CredentialFile> ReadCredentialFile(absl::string_view flag, const std::string& path) {
  if (path.empty()) return BadInput(flag, " is empty; it takes a file's path");
  std::ifstream file(ExpandHome(path), std::ios::binary);
  if (!file && MayBeASecret(path)) {
    return BadInput(flag, ": ", std::strerror(errno), "; it takes a file's path, not its contents");
  }
  const std::string origin = absl::StrCat(flag, " ", path);
  if (!file) return BadInput(origin, ": ", std::strerror(errno));

  std::string bytes(kMaxFileBytes + 1, '\0');
  file.read(bytes.data(), kMaxFileBytes + 1);
  if (file.bad()) return BadInput(origin, ": ", std::strerror(errno));
  if (!file.eof()) {
    return BadInput(origin, " is larger than ", kMaxFileMebibytes, " MiB; is it the right file?");
  }
  bytes.resize(file.gcount());
  return CredentialFile{origin, CleanCredentialText(bytes)};
}

}  // namespace gradsum
