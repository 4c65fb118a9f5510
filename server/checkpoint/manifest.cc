#include "server/checkpoint/manifest.h"

#include <fstream>
#include <sstream>

#include <absl/strings/str_cat.h>
#include <google/protobuf/util/json_util.h>
#include <nlohmann/json.hpp>

#include "common/base/durable_file.h"
#include "common/base/status.h"
#include "common/weights/compiled_names.h"
#include "server/checkpoint/checkpoint_folders.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int kFormatVersion = 2;

// The first line holds the checksum of all the others. Every format version must keep this line,
// because it is what tells a newer version from a damaged digit.
std::string FirstLine(absl::string_view others) {
  return absl::StrCat(R"({ "checksum": ")", Checksum(others), "\",\n");
}

absl::string_view AfterFirstLine(absl::string_view text) {
  const size_t end = text.find('\n');
  return end == absl::string_view::npos ? "" : text.substr(end + 1);
}

absl::Status FromNewerRelease(const fs::path& folder, absl::string_view evidence) {
  return BadInput(folder.string(), " was written by a newer gradsum (", evidence,
                  "); upgrade to resume it");
}

void DropCompiledPrefixes(Json& value) {
  if (value.is_string()) value = WithoutCompiledPrefix(value.get<std::string>());
  if (!value.is_structured()) return;
  for (Json& part : value) DropCompiledPrefixes(part);
}

// Format 1 counted the buffers, and named a compiled model's tensors as its wrapper does.
void MigrateFromFormat1(Json& checkpoint) {
  Json& schema = checkpoint.at("model").at("schema");
  schema.erase("buffers");
  DropCompiledPrefixes(schema);
  DropCompiledPrefixes(checkpoint["job"]["optimizer"]);
}

// Throws a Json::exception if a key is missing or has another type.
absl::StatusOr<Manifest> Decode(const fs::path& folder, const Json& json) {
  const auto version = json.at("format_version").get<int64_t>();
  if (version > kFormatVersion) {
    return FromNewerRelease(
        folder, absl::StrCat("its format is ", version, ", and this one reads ", kFormatVersion));
  }
  Manifest manifest;
  for (const char* name : kTensorFiles) {
    const Json& file = json.at("files").at(name);
    manifest.files[name] = {.bytes = file.at("bytes").get<int64_t>(),
                            .checksum = file.at("checksum").get<std::string>()};
  }
  Json checkpoint = json.at("checkpoint");
  if (version == 1) MigrateFromFormat1(checkpoint);
  // A field that this release doesn't know could change the result, so it is not skipped.
  const auto parsed =
      google::protobuf::util::JsonStringToMessage(checkpoint.dump(), &manifest.checkpoint);
  if (!parsed.ok()) return FromNewerRelease(folder, std::string(parsed.message()));
  return manifest;
}

}  // namespace

absl::Status WriteManifest(const fs::path& folder, const Manifest& manifest) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string checkpoint;
  const auto printed =
      google::protobuf::util::MessageToJsonString(manifest.checkpoint, &checkpoint, options);
  if (!printed.ok()) return absl::InternalError(printed.ToString());

  Json json = {{"format_version", kFormatVersion}};
  for (const auto& [name, file] : manifest.files) {
    json["files"][name] = {{"bytes", file.bytes}, {"checksum", file.checksum}};
  }
  json["checkpoint"] = Json::parse(checkpoint);
  const std::string text = json.dump(2) + "\n";
  const absl::string_view content = AfterFirstLine(text);
  return WriteDurably(folder / kManifestFile, absl::StrCat(FirstLine(content), content));
}

absl::StatusOr<Manifest> ReadManifest(const fs::path& folder) {
  const std::ifstream file(folder / kManifestFile, std::ios::binary);
  if (!file) return ReadError(folder / kManifestFile);
  std::ostringstream buffer;
  buffer << file.rdbuf();
  const std::string text = std::move(buffer).str();
  if (!text.starts_with(FirstLine(AfterFirstLine(text)))) {
    return absl::DataLossError(absl::StrCat(kManifestFile, " doesn't match its checksum"));
  }
  try {
    return Decode(folder, Json::parse(text));
  } catch (const Json::exception& error) {
    return absl::DataLossError(absl::StrCat(kManifestFile, " is malformed: ", error.what()));
  }
}

absl::Status VerifyFiles(const fs::path& folder, const Manifest& manifest) {
  for (const auto& [name, expected] : manifest.files) {
    GRADSUM_ASSIGN_OR_RETURN(const FileSummary found, Summarize(folder / name));
    if (found.bytes != expected.bytes) {
      return absl::DataLossError(
          absl::StrCat(name, " has ", found.bytes, " bytes instead of ", expected.bytes));
    }
    if (found.checksum != expected.checksum) {
      return absl::DataLossError(absl::StrCat(name, " doesn't match its checksum"));
    }
  }
  return absl::OkStatus();
}

}  // namespace gradsum
