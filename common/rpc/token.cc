#include "common/rpc/token.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>

#include "common/base/status.h"
#include "common/base/unique_fd.h"
#include "common/config/home.h"
#include "common/rpc/credential_file.h"

namespace gradsum {
namespace {

constexpr char kVariable[] = "GRADSUM_TOKEN";
constexpr absl::string_view kScheme = "Bearer ";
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

absl::StatusOr<std::optional<Token>> Token::Load(const std::optional<std::string>& file) {
  CredentialFile source;
  if (file) {
    GRADSUM_ASSIGN_OR_RETURN(source, ReadCredentialFile("--token-file", *file));
  } else if (const char* value = std::getenv(kVariable)) {
    source = {kVariable, CleanCredentialText(value)};
  } else {
    return std::optional<Token>();
  }
  // An unset shell variable or a failed command must not turn the check off.
  if (source.text.empty()) {
    return BadInput(source.origin, " is empty; make a token with `openssl rand -hex 32`",
                    file ? "" : ", or unset the variable");
  }
  if (source.text.size() > kMaxBytes) {
    return BadInput(source.origin, " holds ", source.text.size(),
                    " bytes, and a token may have at most ", kMaxBytes);
  }
  return std::optional(Token(source.text));
}

absl::StatusOr<Token> Token::OfThisUser() {
  const auto secret = ReadOrMakeSecret(absl::StrCat("/tmp/gradsum-", geteuid()));
  if (secret.ok()) return Token(*secret);
  // Another user may have taken that name. This is second choice, as a job may have no home.
  const auto at_home = ReadOrMakeSecret(ExpandHome("~/.gradsum"));
  if (at_home.ok()) return Token(*at_home);
  return secret.status();
}

Token::Token(absl::string_view secret)
    : text_(std::ranges::all_of(secret, absl::ascii_isprint) ? std::string(secret)
                                                             : absl::Base64Escape(secret)),
      digest_(DigestOf(text_)) {}

std::string Token::Header() const { return absl::StrCat(kScheme, text_); }

bool Token::Matches(absl::string_view header) const {
  if (!absl::StartsWithIgnoreCase(header, kScheme)) return false;
  const Digest offered = DigestOf(header.substr(kScheme.size()));
  return CRYPTO_memcmp(offered.data(), digest_.data(), digest_.size()) == 0;
}

Token::Digest Token::DigestOf(absl::string_view text) {
  static_assert(sizeof(Digest) == SHA256_DIGEST_LENGTH);
  Digest digest;
  // If this could fail quietly, every token would have the same digest.
  if (SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data()) ==
      nullptr) {
    std::abort();
  }
  return digest;
}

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
