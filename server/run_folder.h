#pragma once

#include <filesystem>
#include <memory>

#include <absl/status/statusor.h>

#include "common/base/unique_fd.h"
#include "common/wire/address.h"
#include "gradsum/v1/job.pb.h"

namespace gradsum {

// The folder that --out names, held by one server at a time.
class RunFolder {
 public:
  // Creates it if need be. Refuses a folder that is in use or holds results, and leaves it as is.
  static absl::StatusOr<std::unique_ptr<RunFolder>> Claim(const std::filesystem::path& path);
  ~RunFolder();

  // Writes job.yaml, and `address`, which lasts as long as the claim.
  absl::Status Describe(const v1::Job& job, const Address& address) const;

  std::filesystem::path metrics_path() const { return path_ / "metrics.jsonl"; }
  std::filesystem::path model_path() const { return path_ / "model.safetensors"; }

 private:
  RunFolder(std::filesystem::path path, UniqueFd lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}

  std::filesystem::path path_;
  UniqueFd lock_;
};

}  // namespace gradsum
