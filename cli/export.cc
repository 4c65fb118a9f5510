#include "cli/export.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <system_error>

#include <absl/cleanup/cleanup.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/unique_fd.h"
#include "common/tensor/guard.h"
#include "common/weights/compiled_names.h"
#include "common/weights/torch_writer.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<fs::path> FindWeights(const fs::path& run) {
  std::error_code ignored;
  if (!fs::is_directory(run, ignored)) return run;
  fs::path weights = run / "model.safetensors";
  if (!fs::exists(weights, ignored)) {
    return BadInput(run.string(),
                    " has no model.safetensors. A run writes it to its --out folder when it ends. ",
                    "For a run that hasn't, name one of the folders in its checkpoints/");
  }
  return weights;
}

absl::Status CheckDestination(const fs::path& file, const fs::path& source) {
  std::error_code ignored;
  if (fs::equivalent(file, source, ignored)) {
    return BadInput(file.string(), " is the file to export from. Choose another name");
  }
  if (fs::exists(file, ignored) && !fs::is_regular_file(file, ignored)) {
    return BadInput(file.string(), " is not a file. Name the file to write, such as model.pt");
  }
  return absl::OkStatus();
}

absl::Status WriteAtomically(const StateDict& tensors, const std::string& key,
                             const fs::path& file) {
  const std::string failure = absl::StrCat("cannot write ", file.string());
  const std::string temporary = absl::StrCat(file.string(), ".", getpid(), ".tmp");
  std::ofstream out(temporary, std::ios::binary);
  if (!out) return BadInput(failure, ": ", std::generic_category().message(errno));
  const absl::Cleanup remove_temporary = [&temporary] { unlink(temporary.c_str()); };

  GRADSUM_RETURN_IF_ERROR(Guard([&] { WriteTorchFile(tensors, key, out); }));
  out.close();
  if (!out) return absl::DataLossError(failure + ": " + std::generic_category().message(errno));
  const UniqueFd written(open(temporary.c_str(), O_RDONLY | O_CLOEXEC));
  if (!written.valid() || fsync(written.get()) != 0 ||
      std::rename(temporary.c_str(), file.c_str()) != 0) {
    return absl::ErrnoToStatus(errno, failure);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Export(const ExportOptions& options) {
  GRADSUM_ASSIGN_OR_RETURN(const fs::path source, FindWeights(options.run));
  GRADSUM_RETURN_IF_ERROR(CheckDestination(options.file, source));
  StateDict tensors;
  GRADSUM_RETURN_IF_ERROR(Guard([&] { tensors = ReadStateDict(source); }));
  for (auto& [name, tensor] : tensors) name = options.prefix + WithoutCompiledPrefix(name);
  GRADSUM_RETURN_IF_ERROR(WriteAtomically(tensors, options.key, options.file));
  LogInfo(absl::StrCat("wrote ", Counted(std::ssize(tensors), "tensor"), " to ",
                       options.file.string()));
  return absl::OkStatus();
}

}  // namespace gradsum
