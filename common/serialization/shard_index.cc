#include "common/serialization/shard_index.h"

#include <fstream>
#include <regex>
#include <system_error>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "common/base/input_error.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

// A safetensors file may start with a brace too, but a zero follows within its first 8 bytes.
bool StartsAsJson(std::istream& file) {
  std::string start(8, '\0');
  file.read(start.data(), std::ssize(start)).seekg(0);
  return start.starts_with('{') && !absl::StrContains(start, '\0');
}

bool Lists(const fs::path& index, const std::string& file) {
  try {
    const ShardIndex shards = ReadShardIndex(index).value_or(ShardIndex());
    return shards.size() > 1 && shards.contains(file);
  } catch (const InputError&) {
    return false;  // It may be the index of something else.
  }
}

}  // namespace

std::optional<ShardIndex> ReadShardIndex(const fs::path& path) {
  std::error_code absent;
  if (!fs::is_regular_file(path, absent)) return std::nullopt;
  std::ifstream file(path, std::ios::binary);
  if (!StartsAsJson(file)) return std::nullopt;
  const auto json = nlohmann::json::parse(file, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) {
    throw InputError("its JSON is truncated or damaged. Copy or download it again");
  }
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object() || map->empty()) {
    throw InputError("it is JSON, but has no weight_map of shards. Name the model's folder");
  }
  ShardIndex shards;
  for (const auto& [name, shard] : map->items()) {
    if (!shard.is_string() || absl::StrContains(shard.get<std::string>(), '/')) {
      throw InputError("its weight_map names no file of this folder for \"" + name + "\"");
    }
    shards[shard.get<std::string>()].insert(name);
  }
  if (const size_t count = ShardCountInName(shards.begin()->first); shards.size() < count) {
    throw InputError(absl::StrCat("its weight_map lists only ", shards.size(), " of the ", count,
                                  " shards. Copy or download it again"));
  }
  return shards;
}

std::optional<fs::path> FindIndexOf(const fs::path& file) {
  std::error_code unreadable;
  const fs::path folder = fs::absolute(file, unreadable).parent_path();
  for (const fs::path& other : fs::directory_iterator(folder, unreadable)) {
    // A variant's index is called model.safetensors.index.fp16.json.
    if (other.extension() == ".json" && absl::StrContains(other.filename().string(), ".index.") &&
        Lists(other, file.filename())) {
      return other;
    }
  }
  return std::nullopt;
}

size_t ShardCountInName(const std::string& name) {
  const std::regex numbering(R"(-\d{5}-of-(\d{5,6})\.)");
  std::smatch match;
  return std::regex_search(name, match, numbering) ? std::stoul(match[1]) : 1;
}

}  // namespace gradsum
