#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include <absl/status/statusor.h>

#include "common/base/unique_fd.h"
#include "common/wire/address.h"
#include "server/checkpoint/checkpoint_store.h"
#include "server/metrics/run_logs.h"

namespace gradsum {

// The folder that --out names, held by one server at a time. Nothing that an earlier run left in it
// is changed before RewindTo.
class RunFolder {
 public:
  // Creates it if need be. Refuses a folder that is in use, or has files that gradsum didn't write
  // and would overwrite.
  static absl::StatusOr<std::unique_ptr<RunFolder>> Claim(const std::filesystem::path& path);
  ~RunFolder();

  // The checkpoint that `job` goes on from, if any. Refuses a job that can't, naming what changed.
  absl::StatusOr<std::optional<StoredCheckpoint>> FindResumePoint(const v1::Job& job) const;

  // Writes a new run's job.yaml, and `address`, which lasts as long as the claim.
  absl::Status Describe(const v1::Job& job, const Address& address) const;

  // Voids what came after `position`, and opens the logs there for `job`, which ends at
  // `total_steps`.
  absl::StatusOr<RunLogs> RewindTo(const v1::Position& position, const v1::Job& job,
                                   int64_t total_steps);

  CheckpointStore& checkpoints() { return checkpoints_; }
  std::filesystem::path metrics_path() const { return path_ / "metrics.jsonl"; }
  std::filesystem::path model_path() const { return path_ / "model.safetensors"; }

 private:
  RunFolder(std::filesystem::path path, UniqueFd lock)
      : path_(std::move(path)), lock_(std::move(lock)), checkpoints_(path_ / "checkpoints") {}

  std::filesystem::path path_;
  UniqueFd lock_;
  CheckpointStore checkpoints_;
};

}  // namespace gradsum
