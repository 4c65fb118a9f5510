#include "server/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <string>
#include <system_error>

#include "common/base/status.h"
#include "common/job/job_file.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

bool HasContents(const fs::path& file) {
  std::error_code missing;
  return fs::file_size(file, missing) > 0 && !missing;
}

// A job.yaml that JobToYaml didn't write is the user's own, perhaps the very job being run.
bool IsUsersJobFile(const fs::path& file) {
  std::string first_line;
  std::getline(std::ifstream(file), first_line);
  return HasContents(file) && !first_line.starts_with(kWrittenJobMark);
}

// Readers see all of the text or no file.
absl::Status WriteWhole(const fs::path& path, const std::string& text) {
  const fs::path partial = path.string() + ".partial";
  std::ofstream file(partial);
  file << text;
  file.close();
  if (file && std::rename(partial.c_str(), path.c_str()) == 0) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("can't write ", path.string(), ": ", strerror(errno)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<RunFolder>> RunFolder::Claim(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) return BadInput("--out ", path.string(), " can't be a folder: ", error.message());
  if (access(path.c_str(), W_OK) != 0) {
    return BadInput("--out ", path.string(), " can't be written: ", strerror(errno));
  }
  UniqueFd lock(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Other errors come from network file systems that can't lock, which is no reason to stop.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return BadInput("--out ", path.string(), " is in use by another server");
  }
  if (HasContents(path / "metrics.jsonl") || HasContents(path / "model.safetensors")) {
    return BadInput("--out ", path.string(),
                    " already holds a run; choose another folder, or remove this one");
  }
  if (IsUsersJobFile(path / "job.yaml")) {
    return BadInput("--out ", path.string(),
                    " has a job.yaml that the run would overwrite; choose another folder");
  }
  return std::unique_ptr<RunFolder>(new RunFolder(path, std::move(lock)));
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  fs::remove(path_ / "address", ignored);
}

absl::Status RunFolder::Describe(const v1::Job& job, const Address& address) const {
  GRADSUM_RETURN_IF_ERROR(WriteWhole(path_ / "job.yaml", JobToYaml(job)));
  return WriteWhole(path_ / "address", address.ToString() + "\n");
}

}  // namespace gradsum
