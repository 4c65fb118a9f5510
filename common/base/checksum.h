#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace gradsum {

// The 64-bit XXH3 as 16 hexadecimal digits.
std::string Checksum(absl::string_view bytes);

struct FileSummary {
  int64_t bytes = 0;
  std::string checksum;

  bool operator==(const FileSummary&) const = default;
};

// Reads the file from byte `start` on, a small block at a time.
absl::StatusOr<FileSummary> Summarize(const std::filesystem::path& path, int64_t start = 0);

// kDataLoss, naming the file and what errno says.
absl::Status ReadError(const std::filesystem::path& path);

}  // namespace gradsum
