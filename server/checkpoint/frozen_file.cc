#include "server/checkpoint/frozen_file.h"

#include "common/base/durable_file.h"
#include "common/base/status.h"
#include "common/layout/layout.h"
#include "common/layout/tensor_spec.h"
#include "server/checkpoint/checkpoint_folders.h"
#include "server/checkpoint/safetensors_writer.h"

namespace gradsum {
namespace {

// With fewer frozen bytes, such as a few masks, model.safetensors is better left whole.
bool IsWorthAFile(int64_t bytes, const v1::Schema& schema) {
  int64_t trained = 0;
  for (const v1::TensorSpec& spec : ShardedTensors(schema)) trained += ByteCount(spec);
  return bytes >= (4 << 20) && bytes >= trained / 10;
}

}  // namespace

std::string FrozenFile::NameOf(const FileSummary& summary) {
  return absl::StrCat("frozen-", summary.checksum, ".safetensors");
}

absl::Status FrozenFile::WriteIfNeeded(const std::filesystem::path& root, const v1::Schema& schema,
                                       const UntrainedBytes& untrained,
                                       const std::vector<bool>& unchanged) {
  if (std::error_code absent;
      summary_ && std::cmp_equal(file_size(root / NameOf(*summary_), absent), summary_->bytes)) {
    return absl::OkStatus();
  }
  *this = {};
  std::vector<v1::TensorSpec> specs;
  UntrainedBytes values;
  int64_t bytes = 0;
  for (int i = 0; i < std::ssize(unchanged); ++i) {
    if (!unchanged[i]) continue;
    values.push_back(untrained[i]);
    bytes += ByteCount(specs.emplace_back(schema.untrained(i)));
  }
  if (!IsWorthAFile(bytes, schema)) return absl::OkStatus();

  const std::filesystem::path partial = root / kPartialFrozenFile;
  GRADSUM_RETURN_IF_ERROR(CheckRoom(root, bytes));
  GRADSUM_ASSIGN_OR_RETURN(const auto writer,
                           SafetensorsWriter::Create(partial, specs, {{kChecksumNote, ""}}));
  for (int i = 0; i < std::ssize(specs); ++i) {
    GRADSUM_RETURN_IF_ERROR(writer->Write(i, 0, *values[i]));
  }
  GRADSUM_RETURN_IF_ERROR(writer->Finish());
  GRADSUM_ASSIGN_OR_RETURN(const FileSummary summary, Summarize(partial));
  GRADSUM_RETURN_IF_ERROR(Rename(partial, root / NameOf(summary)));
  GRADSUM_RETURN_IF_ERROR(Sync(root));
  summary_ = summary;
  for (size_t i = 0; i < specs.size(); ++i) Remember(specs[i], values[i]);
  return absl::OkStatus();
}

std::shared_ptr<const std::string> FrozenFile::Find(const v1::TensorSpec& tensor) const {
  const auto found = tensors_.find(tensor.names(0));
  return found == tensors_.end() ? nullptr : found->second.lock();
}

void FrozenFile::Remember(const v1::TensorSpec& tensor,
                          const std::shared_ptr<const std::string>& bytes) {
  tensors_[tensor.names(0)] = bytes;
}

}  // namespace gradsum
