#pragma once

#include <array>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace gradsum {

// A job's shared secret.
class Token {
 public:
  // A token of this size, in base64, still fits gRPC's 8 KiB of metadata.
  static constexpr size_t kMaxBytes = 4096;

  // From `file`, else from GRADSUM_TOKEN. Nothing if there is neither.
  static absl::StatusOr<std::optional<Token>> Load(const std::optional<std::string>& file);

  // The token that all of this user's processes on this host use. It is made on first use.
  static absl::StatusOr<Token> OfThisUser();

  const std::string& text() const { return text_; }

  // The value of a call's `authorization` header.
  std::string Header() const;

  // The time this takes tells nothing of the token, not even its length.
  bool Matches(absl::string_view header) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  explicit Token(absl::string_view secret);
  static Digest DigestOf(absl::string_view text);

  // Printable ASCII, as metadata must be.
  std::string text_;
  Digest digest_;
};

// The random text of the file `token` in `folder`. Makes both if need be, for this user alone, and
// refuses a folder that anyone else could have read or written.
absl::StatusOr<std::string> ReadOrMakeSecret(const std::filesystem::path& folder);

}  // namespace gradsum
