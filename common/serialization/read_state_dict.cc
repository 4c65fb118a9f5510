#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iterator>
#include <set>
#include <string_view>
#include <system_error>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <absl/strings/str_cat.h>

#include "common/base/checksum.h"
#include "common/base/input_error.h"
#include "common/base/unique_fd.h"
#include "common/serialization/model_folder.h"
#include "common/serialization/old_torch_reader.h"
#include "common/serialization/safetensors_header.h"
#include "common/serialization/shard_index.h"
#include "common/serialization/state_dict.h"
#include "common/serialization/torch_reader.h"
#include "common/tensor/dtype.h"

namespace gradsum {
namespace {

enum class WeightsFormat : uint8_t { kSafetensors, kTorchZip, kOldTorch };

constexpr size_t kBytesToTellFormat = 512;

// Tells the format from a file's first bytes. For any other kind of file it throws an InputError
// that says what the file seems to be.
WeightsFormat TellFormat(std::string_view start) {
  // Safetensors first: its header length can look like any signature, but its upper half is zero.
  if (start.size() > 8 && start.substr(4, 5) == std::string_view("\0\0\0\0{", 5)) {
    return WeightsFormat::kSafetensors;
  }
  if (start.starts_with("PK\x03\x04")) return WeightsFormat::kTorchZip;

  if (start.size() <= 8) throw InputError("it is empty or truncated. Copy or download it again");
  if (start.starts_with("version https://git-lfs")) {
    throw InputError("it is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`");
  }
  constexpr std::string_view kOldMagicNumber = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  if (start.find(kOldMagicNumber) < 16) return WeightsFormat::kOldTorch;
  if (start.size() > 257 && start.substr(257).starts_with("ustar")) {
    throw InputError(
        "it is a tar archive. Unpack it if the weights are inside. If it is from PyTorch 0.1 and "
        "you trust it, convert it with torch.save(torch.load(FILE, weights_only=False), NEW_FILE)");
  }
  if (start.starts_with('\x80')) {
    throw InputError("it is a plain pickle. Write it with torch.save(model.state_dict(), FILE)");
  }
  if (start.starts_with('<')) {
    throw InputError("it is a web page, not the weights. Download the file that the page links to");
  }
  throw InputError("it is neither a safetensors file nor one from torch.save");
}

// Not at::from_file, whose mapping is writable and so can't be larger than the host's memory.
at::Tensor MapBytes(const std::filesystem::path& path, int64_t size) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  void* bytes = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (bytes == MAP_FAILED) throw InputError(std::generic_category().message(errno));
  return at::from_blob(bytes, {size}, [size](void* start) { munmap(start, size); }, at::kByte);
}

void AddFrozenTensors(const std::filesystem::path& path, StateDict& tensors);

StateDict ReadSafetensors(const std::filesystem::path& path, std::istream& file, int64_t file_bytes,
                          bool is_frozen_file) {
  FileNotes notes;
  const std::vector<SafetensorsEntry> entries = ReadSafetensorsHeader(file, file_bytes, &notes);
  const at::Tensor all = MapBytes(path, file_bytes);
  const absl::string_view contents(static_cast<const char*>(all.const_data_ptr()), file_bytes);
  std::vector<v1::TensorSpec> specs;
  std::ranges::transform(entries, std::back_inserter(specs), &SafetensorsEntry::spec);
  if (notes.contains(kChecksumNote) && !entries.empty() &&
      notes[kChecksumNote] != ContentChecksum(specs, Checksum(contents.substr(entries[0].begin)))) {
    throw InputError(absl::StrCat("it is damaged: its tensors don't match the \"", kChecksumNote,
                                  "\" in its metadata. Restore it, or use a checkpoint"));
  }
  StateDict tensors;
  for (const auto& [spec, begin, end] : entries) {
    const at::IntArrayRef shape(spec.shape().data(), spec.shape_size());
    const at::ScalarType type = ToScalarType(spec.dtype());
    at::Tensor bytes = all.narrow(0, begin, end - begin);
    if (begin % static_cast<int64_t>(at::elementSize(type)) != 0) bytes = bytes.clone();
    tensors.emplace_back(spec.names(0),
                         begin == end ? at::empty(shape, type) : bytes.view(type).view(shape));
  }
  if (notes.contains(kFrozenNote) && !is_frozen_file) {
    AddFrozenTensors(FindFrozenFile(absolute(path).parent_path(), notes[kFrozenNote]), tensors);
  }
  return tensors;
}

void AddFrozenTensors(const std::filesystem::path& path, StateDict& tensors) {
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw InputError("its frozen weights are in " + path.filename().string() +
                     ", which is neither beside it nor in the folder above. Copy that file from "
                     "the run's checkpoints");
  }
  std::set<std::string> own;
  for (const auto& [name, tensor] : tensors) own.insert(name);
  const auto bytes = static_cast<int64_t>(file_size(path));
  for (auto& named : ReadSafetensors(path, file, bytes, /*is_frozen_file=*/true)) {
    if (!own.contains(named.first)) tensors.push_back(std::move(named));
  }
}

StateDict ReadOneFile(const std::filesystem::path& path, const std::string& key) {
  std::error_code error;
  if (is_symlink(path, error) && !exists(path, error)) {
    throw InputError("it is a link to " + read_symlink(path, error).string() +
                     ", which is missing. Copy a folder of the hub's cache with `cp -rL`");
  }
  const auto file_bytes = static_cast<int64_t>(std::filesystem::file_size(path, error));
  if (error) throw InputError(error.message());
  std::ifstream file(path, std::ios::binary);
  if (!file) throw InputError(std::generic_category().message(errno));

  std::string start(std::min<int64_t>(kBytesToTellFormat, file_bytes), '\0');
  file.read(start.data(), std::ssize(start)).seekg(0);
  const WeightsFormat format = TellFormat(start);
  if (format == WeightsFormat::kTorchZip) return ReadTorchFile(path, key);
  if (format == WeightsFormat::kOldTorch) {
    const at::Tensor all = MapBytes(path, file_bytes);
    return ReadOldTorchFile({static_cast<const char*>(all.const_data_ptr()), all.nbytes()}, key);
  }
  if (!key.empty()) throw InputError("it is safetensors, which has no `key`. Try `prefix`");
  return ReadSafetensors(path, file, file_bytes, /*is_frozen_file=*/false);
}

StateDict ReadShard(const std::filesystem::path& path, std::set<std::string> listed,
                    const std::string& key) {
  const auto refuse = [](const char* cause, const std::string& name) {
    throw InputError(absl::StrCat(cause, " \"", name, "\". Copy or download the folder again"));
  };
  StateDict tensors = ReadOneFile(path, key);
  for (const auto& [name, tensor] : tensors) {
    if (listed.erase(name) == 0) refuse("the index doesn't list its tensor", name);
  }
  if (!listed.empty()) refuse("it lacks the index's tensor", *listed.begin());
  return tensors;
}

StateDict ReadFileOrShards(const std::filesystem::path& path, const std::string& key) {
  const std::optional<ShardIndex> index = ReadShardIndex(path);
  if (!index) return ReadOneFile(path, key);
  StateDict tensors;
  for (const auto& [shard, names] : *index) {
    try {
      std::ranges::move(ReadShard(path.parent_path() / shard, names, key),
                        std::back_inserter(tensors));
    } catch (const InputError& error) {
      throw InputError("its shard " + shard + ": " + error.what());
    }
  }
  return tensors;
}

}  // namespace

StateDict ReadStateDict(const std::filesystem::path& path, const std::string& key) {
  std::filesystem::path file = path;
  try {
    file = ResolveWeights(path);
    return ReadFileOrShards(file, key);
  } catch (const InputError& error) {
    throw InputError("cannot read weights from " + file.string() + ": " + error.what());
  }
}

}  // namespace gradsum
