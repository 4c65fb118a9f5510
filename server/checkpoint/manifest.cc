#include "server/checkpoint/manifest.h"

#include <fstream>
#include <sstream>

#include <absl/strings/str_cat.h>
#include <google/protobuf/util/json_util.h>
#include <nlohmann/json.hpp>

#include "common/base/durable_file.h"
#include "common/base/status.h"
#include "common/serialization/compiled_names.h"
#include "common/serialization/file_notes.h"
#include "server/checkpoint/checkpoint_folders.h"
#include "server/checkpoint/frozen_file.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int kFormatVersion = 4;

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

// Format 2 had other names for the untrained tensors, and left out three settings' defaults.
void MigrateFromFormat2(Json& checkpoint) {
  const auto rename = [](Json& object, const char* from, const char* to) {
    Json value = object.value(from, Json::array());
    object.erase(from);
    object[to] = std::move(value);
  };
  rename(checkpoint.at("model"), "kept_hashes", "untrained_hashes");
  rename(checkpoint.at("model").at("schema"), "kept", "untrained");
  Json& job = checkpoint.at("job");
  job.emplace("precision", "PRECISION_FP32");
  job.emplace("wire", "WIRE_FP32");
  job["consistency"].emplace("mode", "MODE_SYNC");
}

Json ToJson(const FileSummary& file) {
  return {{"bytes", file.bytes}, {"checksum", file.checksum}};
}

FileSummary ToSummary(const Json& file) {
  return {file.at("bytes").get<int64_t>(), file.at("checksum").get<std::string>()};
}

// Throws a Json::exception if a key is missing or has another type.
absl::StatusOr<Manifest> Decode(const fs::path& folder, const Json& json) {
  const auto version = json.at("format_version").get<int64_t>();
  if (version > kFormatVersion) {
    return FromNewerRelease(
        folder, absl::StrCat("its format is ", version, ", and this one reads ", kFormatVersion));
  }
  Manifest manifest;
  for (const char* name : kTensorFiles) manifest.files[name] = ToSummary(json.at("files").at(name));
  if (json.contains("frozen")) manifest.frozen = ToSummary(json.at("frozen"));
  manifest.from_snapshot = json.value("from_snapshot", false);
  Json checkpoint = json.at("checkpoint");
  if (version <= 1) MigrateFromFormat1(checkpoint);
  if (version <= 2) MigrateFromFormat2(checkpoint);
  // Format 4 only added fields, whose defaults mean what earlier formats did.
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
  for (const auto& [name, file] : manifest.files) json["files"][name] = ToJson(file);
  if (manifest.frozen) json["frozen"] = ToJson(*manifest.frozen);
  if (manifest.from_snapshot) json["from_snapshot"] = true;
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

fs::path FrozenPath(const fs::path& folder, const Manifest& manifest) {
  return manifest.frozen ? FindFrozenFile(folder, FrozenFile::NameOf(*manifest.frozen)) : "";
}

absl::Status VerifyFiles(const fs::path& folder, const Manifest& manifest) {
  std::map<fs::path, FileSummary> files;
  for (const auto& [name, summary] : manifest.files) files[folder / name] = summary;
  if (manifest.frozen) files[FrozenPath(folder, manifest)] = *manifest.frozen;
  for (const auto& [path, expected] : files) {
    const std::string name = path.filename();
    GRADSUM_ASSIGN_OR_RETURN(const FileSummary found, Summarize(path));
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
