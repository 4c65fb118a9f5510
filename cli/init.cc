#include <iostream>
#include <memory>
#include <system_error>
#include <utility>

#include <CLI/CLI.hpp>
#include <absl/strings/str_replace.h>

#include "cli/commands.h"
#include "common/base/durable_file.h"
#include "common/base/status.h"
#include "common/config/home.h"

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

// Writes the files of cli/starter into `folder`. Writes nothing if any of them exists already.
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

}  // namespace

Action DefineInitCommand(CLI::App& app) {
  app.description("Writes a task and a job to start from.");
  auto folder = std::make_shared<std::string>(".");
  app.add_option("DIR", *folder, "Where. Default: here")->type_name("");
  return [folder] { return WriteStarter(ExpandHome(*folder)); };
}

}  // namespace gradsum
