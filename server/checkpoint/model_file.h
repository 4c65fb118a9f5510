#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "common/layout/layout.h"
#include "common/wire/shard_link.h"

namespace gradsum {

struct ModelSource {
  v1::Partition partition;
  uint64_t version = 0;
  // A connected link that pulls into host memory.
  std::function<absl::StatusOr<std::unique_ptr<ShardLink>>(const Layout&, int shard)> link_to;
  std::function<absl::string_view(int tensor)> kept_bytes;
};

// Writes the model's state_dict as safetensors, in its own dtypes, holding one chunk at a time.
absl::Status WriteModelFile(const std::filesystem::path& path, const ModelSource& source);

}  // namespace gradsum
