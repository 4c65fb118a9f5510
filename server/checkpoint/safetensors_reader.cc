#include "server/checkpoint/safetensors_reader.h"

#include <algorithm>

#include <absl/strings/str_cat.h>

#include "common/base/checksum.h"
#include "common/base/input_error.h"
#include "common/layout/tensor_spec.h"
#include "common/serialization/compiled_names.h"

namespace gradsum {

absl::StatusOr<SafetensorsReader> SafetensorsReader::Open(const std::filesystem::path& path) {
  SafetensorsReader reader;
  reader.path_ = path;
  reader.file_.open(path, std::ios::binary | std::ios::ate);
  if (!reader.file_) return ReadError(path);
  const int64_t bytes = reader.file_.tellg();
  reader.file_.seekg(0);
  try {
    for (const SafetensorsEntry& entry :
         ReadSafetensorsHeader(reader.file_, bytes, &reader.notes_)) {
      // Format 1 stored a compiled model under its wrapper's names.
      reader.entries_[WithoutCompiledPrefix(entry.spec.names(0))] = entry;
    }
  } catch (const InputError& error) {
    return absl::DataLossError(absl::StrCat(path.string(), ": ", error.what()));
  }
  return reader;
}

absl::Status SafetensorsReader::Read(const v1::TensorSpec& spec, int64_t offset,
                                     absl::Span<char> bytes) {
  const auto found = entries_.find(spec.names(0));
  if (found == entries_.end() || found->second.spec.dtype() != spec.dtype() ||
      !std::ranges::equal(found->second.spec.shape(), spec.shape())) {
    return absl::DataLossError(absl::StrCat(path_.string(), " has no tensor \"", spec.names(0),
                                            "\" of ", ShapeAndType(spec)));
  }
  if (!file_.seekg(found->second.begin + offset).read(bytes.data(), std::ssize(bytes))) {
    return absl::DataLossError(
        absl::StrCat("cannot read \"", spec.names(0), "\" from ", path_.string()));
  }
  return absl::OkStatus();
}

v1::Dtype SafetensorsReader::TypeOf(const v1::TensorSpec& spec) const {
  const auto found = entries_.find(spec.names(0));
  return found == entries_.end() ? v1::DTYPE_UNSPECIFIED : found->second.spec.dtype();
}

std::vector<v1::TensorSpec> SafetensorsReader::Tensors() const {
  std::vector<v1::TensorSpec> tensors;
  tensors.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) tensors.emplace_back(entry.spec).set_names(0, name);
  return tensors;
}

}  // namespace gradsum
