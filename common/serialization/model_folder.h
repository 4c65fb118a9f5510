#pragma once

#include <filesystem>
#include <string>

// A model's folder, as save_pretrained writes it and the Hugging Face hub serves it. Links are
// never resolved, since in the hub's cache they lead to files that have lost their names.

namespace gradsum {

// For a folder, its file of weights or its index of shards, and otherwise `path` itself. Throws an
// InputError with the cause, but not the path, if the folder has none or several, or if the file is
// one shard of several.
std::filesystem::path ResolveWeights(const std::filesystem::path& path);

bool IsRunFolder(const std::filesystem::path& folder);

// Whether the folder has a file that is named like weights.
bool HasWeightFiles(const std::filesystem::path& folder);

// These take a result of ResolveWeights.
bool IsPeftAdapter(const std::filesystem::path& file);
bool IsFromTransformers(const std::filesystem::path& file);

// Covers every shard, and no file's path. Empty if any of the weights can't be read.
std::string WeightsChecksum(const std::filesystem::path& path);

}  // namespace gradsum
