#pragma once

#include <cstdint>
#include <filesystem>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

namespace gradsum {

// Flushes a file or folder to the disk. A rename survives a power cut only once its folder is
// synced.
absl::Status Sync(const std::filesystem::path& path);

// Replaces `path`. Readers, also after a power cut, see all of `text` or what was there before.
absl::Status WriteDurably(const std::filesystem::path& path, absl::string_view text);

// kResourceExhausted unless the disk of `folder` has `bytes` free. Filling the disk would also fail
// the run's other writes.
absl::Status CheckRoom(const std::filesystem::path& folder, int64_t bytes);

}  // namespace gradsum
