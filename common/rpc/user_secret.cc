#include "common/rpc/user_secret.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include <absl/strings/escaping.h>

#include "common/base/status.h"
#include "common/base/unique_fd.h"

namespace gradsum {
namespace {

constexpr size_t kSecretBytes = 32;

// If processes start together, only one's file gets the name `file`, and all read that secret.
bool MakeSecret(const std::filesystem::path& file) {
  std::string bytes(kSecretBytes, '\0');
  if (getentropy(bytes.data(), bytes.size()) != 0) return false;
  const std::string text = absl::BytesToHexString(bytes);
  std::string temporary = file.string() + ".XXXXXX";
  const UniqueFd own(mkostemp(temporary.data(), O_CLOEXEC));
  const bool made = own.valid() && write(own.get(), text.data(), text.size()) == std::ssize(text) &&
                    fsync(own.get()) == 0 &&
                    (link(temporary.c_str(), file.c_str()) == 0 || errno == EEXIST);
  const int error = errno;
  unlink(temporary.c_str());
  errno = error;
  return made;
}

}  // namespace

absl::StatusOr<std::string> ReadOrMakeSecret(const std::filesystem::path& folder) {
  const auto refusal = [&](const char* problem) {
    return BadInput("can't keep your token in ", folder.string(), ": ", problem,
                    ". Give every process a token in GRADSUM_TOKEN");
  };
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) return refusal(strerror(errno));
  struct stat facts = {};
  if (lstat(folder.c_str(), &facts) != 0 || !S_ISDIR(facts.st_mode) || facts.st_uid != geteuid() ||
      (facts.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    return refusal("it is not a folder that only you can open");
  }
  // Held until the process ends, because systemd-tmpfiles spares a folder that is locked.
  flock(open(folder.c_str(), O_RDONLY | O_CLOEXEC), LOCK_SH | LOCK_NB);

  const std::filesystem::path file = folder / "token";
  if (access(file.c_str(), F_OK) != 0 && !MakeSecret(file)) return refusal(strerror(errno));
  std::string secret;
  std::ifstream(file) >> secret;
  if (secret.size() != 2 * kSecretBytes) return refusal("the token there is damaged");
  return secret;
}

}  // namespace gradsum
