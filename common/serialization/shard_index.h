#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>

// The index of a model that is saved in several files, such as model.safetensors.index.json.

namespace gradsum {

// The names of the tensors in each file. The files are beside the index.
using ShardIndex = std::map<std::string, std::set<std::string>>;

// Nothing if the file isn't JSON. Throws an InputError with the cause, but not the path.
std::optional<ShardIndex> ReadShardIndex(const std::filesystem::path& path);

// The index beside `file` that lists it among other files.
std::optional<std::filesystem::path> FindIndexOf(const std::filesystem::path& file);

// N for a name such as model-00001-of-0000N.safetensors, and otherwise 1.
size_t ShardCountInName(const std::string& name);

}  // namespace gradsum
