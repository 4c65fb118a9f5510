#include "server/checkpoint/stored_snapshot.h"

#include <algorithm>
#include <deque>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/layout/stored_tensors.h"
#include "server/checkpoint/checkpoint_files.h"

namespace gradsum {
namespace {

// In a worker's order: the parameters' entries, and then the task's tensors by number.
std::vector<v1::TensorSpec> EntriesOutsideTables(const SafetensorsReader& optimizer,
                                                 const v1::Schema& schema) {
  std::set<std::string> tables;
  for (const v1::Table& table : schema.tables()) tables.insert(table.tensor().names(0));
  std::vector<v1::TensorSpec> entries = optimizer.Tensors();
  std::erase_if(entries, [&](const v1::TensorSpec& spec) {
    return tables.contains(spec.names(0).substr(0, spec.names(0).rfind('.')));
  });
  std::ranges::stable_sort(entries, {}, [](const v1::TensorSpec& spec) {
    return spec.names(0).starts_with(kTaskTensorPrefix) ? spec.names(0).size() : 0;
  });
  return entries;
}

class StoredSnapshot final : public SnapshotSource {
 public:
  StoredSnapshot(const v1::Checkpoint& checkpoint, absl::Span<const uint64_t> known_hashes,
                 CheckpointFiles files)
      : files_(std::move(files)) {
    const v1::Schema& schema = checkpoint.model().schema();
    *header_.mutable_untrained_hashes() = checkpoint.model().untrained_hashes();
    header_.mutable_untrained_hashes()->Resize(schema.untrained_size(), 0);
    *header_.mutable_attributes() = checkpoint.attributes();
    header_.set_task_state(checkpoint.task_state());
    for (int i = 0; i < schema.untrained_size(); ++i) {
      const uint64_t hash = header_.untrained_hashes(i);
      if (hash != 0 && i < std::ssize(known_hashes) && known_hashes[i] == hash) continue;
      *header_.add_model() = schema.untrained(i);
    }
    for (const v1::TensorSpec& parameter : schema.parameters()) {
      const bool has_own_type = files_.With(parameter).TypeOf(parameter) == parameter.dtype();
      *header_.add_model() = has_own_type ? parameter : WeightsOf(parameter);
    }
    for (v1::TensorSpec& spec : EntriesOutsideTables(files_.optimizer, schema)) {
      *header_.add_optimizer() = std::move(spec);
    }
    for (const v1::TensorSpec& spec : header_.model()) Append(spec, files_.With(spec));
    for (const v1::TensorSpec& spec : header_.optimizer()) Append(spec, files_.optimizer);
  }

  const v1::SnapshotHeader& header() const override { return header_; }

  absl::Status Read(absl::Span<char> bytes) override {
    while (!bytes.empty()) {
      if (unread_.empty()) return absl::DataLossError("the checkpoint has no more tensors");
      Unread& next = unread_.front();
      const absl::Span<char> piece = bytes.subspan(0, ByteCount(*next.spec) - next.offset);
      GRADSUM_RETURN_IF_ERROR(next.file->Read(*next.spec, next.offset, piece));
      bytes.remove_prefix(piece.size());
      next.offset += std::ssize(piece);
      if (next.offset == ByteCount(*next.spec)) unread_.pop_front();
    }
    return absl::OkStatus();
  }

 private:
  struct Unread {
    const v1::TensorSpec* spec = nullptr;
    SafetensorsReader* file = nullptr;
    int64_t offset = 0;
  };

  void Append(const v1::TensorSpec& spec, SafetensorsReader& file) {
    unread_.push_back({&spec, &file});
  }

  CheckpointFiles files_;
  v1::SnapshotHeader header_;
  std::deque<Unread> unread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<SnapshotSource>> OpenStoredSnapshot(
    const StoredCheckpoint& stored, absl::Span<const uint64_t> known_hashes) {
  GRADSUM_ASSIGN_OR_RETURN(CheckpointFiles files, CheckpointFiles::Open(stored));
  return std::make_unique<StoredSnapshot>(stored.checkpoint, known_hashes, std::move(files));
}

}  // namespace gradsum
