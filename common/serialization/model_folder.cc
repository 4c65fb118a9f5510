#include "common/serialization/model_folder.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <system_error>
#include <vector>

#include "common/base/checksum.h"
#include "common/base/input_error.h"
#include "common/serialization/name_list.h"
#include "common/serialization/shard_index.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

// A broken link counts, so that the error can name it.
bool IsPresent(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

// Tries the names in from_pretrained's order.
std::optional<fs::path> FindStem(const fs::path& folder, const std::string& safetensors,
                                 const std::string& pickled) {
  for (const std::string& name : {safetensors + ".safetensors", pickled + ".bin"}) {
    if (IsPresent(folder / name)) return FindIndexOf(folder / name).value_or(folder / name);
    if (fs::path index = folder / (name + ".index.json"); IsPresent(index)) return index;
  }
  return std::nullopt;
}

// The cache's models--OWNER--NAME stands for the snapshot of its main branch.
fs::path SnapshotOf(const fs::path& folder) {
  std::string commit;
  return std::ifstream(folder / "refs/main") >> commit ? folder / "snapshots" / commit : folder;
}

// The files of transformers or timm, of diffusers and of PEFT.
std::vector<fs::path> WeightsInFolder(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& [safetensors, pickled] :
       {std::pair("model", "pytorch_model"),
        std::pair("diffusion_pytorch_model", "diffusion_pytorch_model"),
        std::pair("adapter_model", "adapter_model")}) {
    if (auto file = FindStem(SnapshotOf(folder), safetensors, pickled)) files.push_back(*file);
  }
  return files;
}

std::vector<std::string> WeightFileNames(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code unreadable;
  for (const fs::path& file : fs::directory_iterator(SnapshotOf(folder), unreadable)) {
    for (const char* extension : {".safetensors", ".bin", ".pt", ".pth", ".ckpt"}) {
      if (file.extension() == extension) names.push_back(file.filename());
    }
  }
  std::ranges::sort(names);
  return names;
}

[[noreturn]] void RefuseFolder(const fs::path& folder) {
  const std::vector<std::string> names = WeightFileNames(folder);
  const std::string lack =
      "the folder has no model.safetensors, pytorch_model.bin or index of them";
  if (names.empty()) throw InputError(lack);
  if (ShardCountInName(names[0]) == 1) {
    throw InputError(lack + ". Name one of its files: " + ListNames(names));
  }
  if (const auto index = FindIndexOf(SnapshotOf(folder) / names[0])) {
    throw InputError(lack + ". Name " + index->string());
  }
  throw InputError("the folder has shards such as " + names[0] +
                   ", but not their .index.json. Copy or download that too");
}

void RefuseShard(const fs::path& file) {
  const std::string cause = "it is only one shard of a model. ";
  if (const std::optional<fs::path> index = FindIndexOf(file)) {
    const fs::path folder = index->parent_path();
    throw InputError(cause + (WeightsInFolder(folder) == std::vector{*index}
                                  ? "Name the folder, " + folder.string()
                                  : "Name the index, " + index->string()));
  }
  if (ShardCountInName(file.filename()) > 1) {
    throw InputError(cause + "Name a folder that has all the shards and their .index.json");
  }
}

}  // namespace

fs::path ResolveWeights(const fs::path& path) {
  if (std::error_code absent; !fs::is_directory(path, absent)) {
    if (IsPresent(path)) RefuseShard(path);
    return path;
  }
  // The run may have trained on since it wrote its model.
  if (IsRunFolder(path)) {
    throw InputError("it is a run's folder. Name its model.safetensors, or one of its checkpoints");
  }
  const std::vector<fs::path> files = WeightsInFolder(path);
  if (files.empty()) RefuseFolder(path);
  if (files.size() > 1) {
    throw InputError("the folder has both " + files[0].filename().string() + " and " +
                     files[1].filename().string() + ". Name one of them");
  }
  return files[0];
}

bool IsRunFolder(const fs::path& folder) {
  return IsPresent(folder / "job.yaml") && IsPresent(folder / "metrics.jsonl");
}

bool HasWeightFiles(const fs::path& folder) { return !WeightFileNames(folder).empty(); }

bool IsPeftAdapter(const fs::path& file) { return file.stem() == "adapter_model"; }

bool IsFromTransformers(const fs::path& file) {
  return IsPresent(file.parent_path() / "config.json");
}

std::string WeightsChecksum(const fs::path& path) {
  const auto of_file = [](const fs::path& file) {
    return Summarize(file).value_or(FileSummary()).checksum;
  };
  try {
    // A lone shard is summed too, so that a run doesn't resume with it as its `init`.
    std::error_code absent;
    const fs::path file = fs::is_directory(path, absent) ? ResolveWeights(path) : path;
    const std::optional<ShardIndex> index = ReadShardIndex(file);
    if (!index) return of_file(file);
    std::string checksums;
    for (const auto& [shard, names] : *index) {
      const std::string checksum = of_file(file.parent_path() / shard);
      if (checksum.empty()) return "";
      checksums += checksum;
    }
    return Checksum(checksums);
  } catch (const InputError&) {
    return "";
  }
}

}  // namespace gradsum
