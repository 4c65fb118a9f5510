#include "cli/init.h"

#include <iostream>
#include <system_error>
#include <utility>

#include <absl/strings/str_replace.h>

#include "common/base/durable_file.h"
#include "common/base/status.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

constexpr std::pair<const char*, const char*> kFiles[] = {
#include "starter_files.inc"
};

std::string QuotedForShell(const std::string& word) {
  const bool plain = word.find_first_not_of(
                         "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./-") ==
                     std::string::npos;
  return plain ? word : absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

}  // namespace

absl::Status WriteStarter(const fs::path& folder) {
  std::error_code error;
  for (const auto& [name, text] : kFiles) {
    if (fs::exists(fs::symlink_status(folder / name, error))) {
      return BadInput((folder / name).string(), " is there already; choose another folder");
    }
  }
  fs::create_directories(folder, error);
  if (error) return BadInput("\"", folder.string(), "\" can't be a folder: ", error.message());
  for (const auto& [name, text] : kFiles) {
    GRADSUM_RETURN_IF_ERROR(WriteDurably(folder / name, text));
  }

  const std::string job = QuotedForShell((folder / "job.yaml").lexically_normal().string());
  std::cout << "Wrote a task and its job. Next:\n"
            << "  gradsum verify " << job << "\n"
            << "  gradsum train " << job << " --out run\n";
  return absl::OkStatus();
}

}  // namespace gradsum
