#include "common/config/yaml_reader.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include "common/base/log.h"
#include "common/config/json_comments.h"
#include "common/config/scalar.h"
#include "common/config/setting_builder.h"

namespace gradsum {
namespace {

using OriginOf = std::function<std::string(int)>;

constexpr size_t kMaxFileBytes = size_t{1024} * 1024;

std::string ReadBytes(const std::filesystem::path& path, const std::string& label) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes(kMaxFileBytes + 1, '\0');
  file.read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  if (!file.is_open() || file.bad()) {
    RefuseAt(label, "can't read the job file: " + std::generic_category().message(errno));
  }
  bytes.resize(file.gcount());
  if (bytes.size() > kMaxFileBytes) RefuseAt(label, "too large for a job file (over 1 MiB)");
  return bytes;
}

// Finds what yaml-cpp would let through, or would blame on something else.
void CheckLines(const std::string& text, const OriginOf& origin_of) {
  if (const std::optional<int> line = FindJsonComment(text)) {
    RefuseAt(
        origin_of(*line),
        "a job file can't have `//` or `/* */` comments; remove this one, or start it with ` #`");
  }
  const bool is_json = absl::StartsWith(absl::StripLeadingAsciiWhitespace(text), "{");
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    if (!IsUtf8(std::string(line)) || absl::StrContains(line, '\0')) {
      RefuseAt(origin_of(number), "this is not UTF-8 text; write it as UTF-8");
    }
    const size_t indent = line.find_first_not_of(" \t");
    if (!is_json && indent != line.npos && line[indent] != '#' && line.find('\t') < indent) {
      RefuseAt(origin_of(number), "indent with spaces; YAML doesn't allow tabs");
    }
    // Text pasted from a web page can hold no-break spaces where YAML needs plain ones.
    const absl::string_view syntax = line.substr(0, std::min(line.find(": "), line.find('#')));
    if (!is_json && absl::StrContains(syntax, "\u00a0")) {
      RefuseAt(origin_of(number), "replace the no-break space (U+00A0) with a plain one");
    }
    ++number;
  }
}

std::string Explain(const std::string& message) {
  namespace messages = YAML::ErrorMsg;
  if (message.starts_with(messages::UNKNOWN_ANCHOR) || message == messages::ALIAS_NOT_FOUND ||
      message == messages::CHAR_IN_ALIAS) {
    return "YAML reads `*` as an alias, and no anchor has this name; put a glob in quotes, as in "
           "\"*.bias\"";
  }
  if (message == messages::MAP_VALUE) {
    return "unexpected `:`; check the indentation, that the line above has a space after its "
           "colon, and that a value holding \": \" is in quotes";
  }
  if (message == messages::END_OF_MAP) return "expected `key: value`; check the indentation";
  if (message == messages::END_OF_MAP_FLOW) return "expected `,` or a closing `}` by here";
  if (message == messages::END_OF_SEQ_FLOW) return "expected `,` or a closing `]` by here";
  if (message.starts_with(messages::INVALID_ESCAPE) || message == messages::INVALID_HEX) {
    return "bad escape in double quotes; put text with backslashes in single quotes";
  }
  if (message == messages::UNKNOWN_TOKEN) {
    return "YAML text can't start with a character such as ` or @; remove it, or use quotes";
  }
  return "not valid YAML: " + Label(message);
}

Setting Parse(const std::string& text, const OriginOf& origin_of) {
  // yaml-cpp lets an unclosed quote swallow the rest of any text that ends in a line break.
  std::istringstream stream(text + (text.ends_with('\n') ? "#" : "\n#"));
  SettingBuilder builder(origin_of);
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& error) {
    if (error.msg == YAML::ErrorMsg::EOF_IN_SCALAR) {
      RefuseAt(origin_of(builder.last_line()), "a quote from here on is never closed");
    }
    const bool at_end = static_cast<size_t>(error.mark.pos) >= text.size();
    RefuseAt(origin_of(at_end ? builder.last_line() : error.mark.line), Explain(error.msg));
  }
  return builder.TakeRoot();
}

}  // namespace

Setting ReadYamlFile(const std::filesystem::path& path) {
  const std::string label = Label(path.string());
  const std::string bytes = ReadBytes(path, label);
  const std::string text =
      absl::StrReplaceAll(absl::StripPrefix(bytes, "\xef\xbb\xbf"), {{"\r\n", "\n"}, {"\r", "\n"}});
  const OriginOf origin_of = [&](int line) { return absl::StrCat(label, ":", line + 1); };
  CheckLines(text, origin_of);
  Setting root = Parse(text, origin_of);
  if (root.kind == Setting::Kind::kNull) {
    RefuseAt(label, "the job file is empty; it needs task, batch_size, optimizer and epochs");
  }
  return root;
}

Setting ReadYamlValue(const std::string& text, const std::string& origin) {
  return Parse(text, [&](int /*line*/) { return origin; });
}

std::string Label(const std::string& bytes) {
  return IsUtf8(bytes) ? Printable(bytes) : absl::CHexEscape(bytes);
}

}  // namespace gradsum
