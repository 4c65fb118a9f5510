#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include <absl/status/statusor.h>

#include "common/rpc/address.h"
#include "server/checkpoint/checkpoint_store.h"
#include "server/coordinator/commands.h"
#include "server/metrics/run_logs.h"
#include "server/run_folder/folder_claim.h"

namespace gradsum {

// The folder that --out names, held by one server at a time. Nothing that an earlier run left in it
// is changed before RewindTo.
class RunFolder {
 public:
  // Refuses a folder that is in use, or has files that gradsum didn't write and would overwrite.
  static absl::StatusOr<std::unique_ptr<RunFolder>> Claim(const std::filesystem::path& path,
                                                          bool lock);
  ~RunFolder();

  // A random number that stays with the folder until another job starts in it.
  uint64_t run_id() const { return run_id_; }

  // The checkpoint that `job` goes on from, if any. Refuses a job that can't, naming what changed.
  absl::StatusOr<std::optional<StoredCheckpoint>> FindResumePoint(
      const v1::Job& job, const std::set<std::string>& allowed_changes);

  // RewindTo writes the lineage too.
  Lineage ReadLineage() const;
  absl::Status WriteLineage(const Lineage& lineage) const;

  // Writes a new run's job.yaml, and `address`, which lasts as long as the claim.
  absl::Status Describe(const v1::Job& job, const Address& address);

  // Voids what came after the position where training begins, and opens the logs there. The first
  // time, it makes sure that the job's results can be written.
  absl::StatusOr<RunLogs> RewindTo(const TrainingBegins& begins, const v1::Job& job);

  // As FolderClaim::Follow. Call it before a write.
  void Follow();

  CheckpointStore& checkpoints() { return checkpoints_; }
  std::filesystem::path metrics_path() const { return path_ / "metrics.jsonl"; }
  std::filesystem::path model_path() const { return path_ / "model.safetensors"; }

 private:
  RunFolder(FolderClaim claim, uint64_t run_id)
      : path_(claim.path()),
        claim_(std::move(claim)),
        run_id_(run_id),
        checkpoints_(path_ / "checkpoints") {}

  absl::Status WriteNames() const;
  absl::Status TryOutputs(const TrainingBegins& begins, const v1::Job& job) const;

  const std::filesystem::path path_;
  FolderClaim claim_;
  uint64_t run_id_;
  CheckpointStore checkpoints_;
  std::string job_yaml_;
  std::string address_;
  bool outputs_tried_ = false;
};

}  // namespace gradsum
