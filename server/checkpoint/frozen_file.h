#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>

#include "common/base/checksum.h"
#include "gradsum/v1/model.pb.h"

namespace gradsum {

// The bytes of each of Schema.untrained. A tensor that changes gets a new string.
using UntrainedBytes = std::vector<std::shared_ptr<const std::string>>;

// The file in a run's `checkpoints` that holds its frozen weights, once for all checkpoints.
class FrozenFile {
 public:
  static std::string NameOf(const FileSummary& summary);

  FrozenFile() = default;
  explicit FrozenFile(FileSummary summary) : summary_(std::move(summary)) {}

  // Nothing if the run has no such file.
  const std::optional<FileSummary>& summary() const { return summary_; }

  // Writes the untrained tensors that are `unchanged`, unless the file is there or would save
  // little.
  absl::Status WriteIfNeeded(const std::filesystem::path& root, const v1::Schema& schema,
                             const UntrainedBytes& untrained, const std::vector<bool>& unchanged);

  // The bytes of a tensor as the file has it, if they are still in memory.
  std::shared_ptr<const std::string> Find(const v1::TensorSpec& tensor) const;
  void Remember(const v1::TensorSpec& tensor, const std::shared_ptr<const std::string>& bytes);

 private:
  std::optional<FileSummary> summary_;
  std::map<std::string, std::weak_ptr<const std::string>> tensors_;
};

}  // namespace gradsum
