#include "common/config/json_comments.h"

#include <algorithm>

#include <absl/strings/ascii.h>

namespace gradsum {
namespace {

// The length of the token or `#` comment that starts `text`, or 0 if JSON has no such token.
size_t TokenLength(std::string_view text) {
  if (text.find_first_of("{}[]:, \t\n") == 0) return 1;
  if (text[0] == '#') return text.find('\n');
  if (text[0] == '-' || absl::ascii_isdigit(text[0])) {
    return text.find_first_not_of("+-.0123456789eE");
  }
  for (const std::string_view word : {"true", "false", "null"}) {
    if (text.starts_with(word)) return word.size();
  }
  for (size_t i = 1; text[0] == '"' && i < text.size(); i += text[i] == '\\' ? 2 : 1) {
    if (text[i] == '"') return i + 1;
  }
  return 0;
}

}  // namespace

std::optional<int> FindJsonComment(std::string_view text) {
  bool in_braces = false;
  for (size_t position = 0; position < text.size();) {
    const std::string_view rest = text.substr(position);
    if (rest.starts_with("//") || rest.starts_with("/*")) {
      return std::ranges::count(text.substr(0, position), '\n');
    }
    in_braces = in_braces || rest[0] == '{';
    const size_t length = std::min(TokenLength(rest), rest.size());
    if (length == 0 || (!in_braces && rest[0] != '#' && !absl::ascii_isspace(rest[0]))) break;
    position += length;
  }
  return std::nullopt;
}

}  // namespace gradsum
