#include "common/rpc/token.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>

#include "common/base/status.h"
#include "common/config/home.h"
#include "common/rpc/credential_file.h"
#include "common/rpc/user_secret.h"

namespace gradsum {
namespace {

constexpr char kVariable[] = "GRADSUM_TOKEN";
constexpr absl::string_view kScheme = "Bearer ";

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

}  // namespace gradsum
