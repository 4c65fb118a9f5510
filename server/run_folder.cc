#include "server/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <string>
#include <system_error>

#include <absl/strings/str_join.h>

#include "common/base/durable_file.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job_changes.h"
#include "common/job/job_file.h"
#include "server/coordinator/plan.h"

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

// model.safetensors is copied to model.previous.safetensors.
absl::Status KeepAsPrevious(const fs::path& file) {
  if (!HasContents(file)) return absl::OkStatus();
  const fs::path copy = fs::path(file).replace_extension(".previous" + file.extension().string());
  std::error_code error;
  fs::copy_file(file, copy, fs::copy_options::overwrite_existing, error);
  if (error) {
    return absl::InternalError(absl::StrCat("can't write ", copy.string(), ": ", error.message()));
  }
  LogInfo(absl::StrCat("kept ", copy.string()));
  return absl::OkStatus();
}

// A file, because NFS locks only what is open for writing. The kernel lets go of it however the
// server ends.
absl::StatusOr<UniqueFd> Lock(const fs::path& folder) {
  UniqueFd lock(open((folder / ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock.valid()) {
    return BadInput("--out ", folder.string(), " can't be written: ", strerror(errno));
  }
  if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno == EWOULDBLOCK) {
    // Not bad input: that server may be stopping, so a retry can work.
    return absl::UnavailableError(
        absl::StrCat("--out ", folder.string(), " is in use by another server"));
  }
  LogWarning(absl::StrCat("--out ", folder.string(), " can't be locked (", strerror(errno),
                          "), so make sure that no other server uses it"));
  return lock;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RunFolder>> RunFolder::Claim(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) return BadInput("--out ", path.string(), " can't be a folder: ", error.message());
  if (IsUsersJobFile(path / "job.yaml")) {
    return BadInput("--out ", path.string(),
                    " has a job.yaml that the run would overwrite; choose another folder");
  }
  GRADSUM_ASSIGN_OR_RETURN(UniqueFd lock, Lock(path));
  return std::unique_ptr<RunFolder>(new RunFolder(path, std::move(lock)));
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  fs::remove(path_ / "address", ignored);
}

absl::StatusOr<std::optional<StoredCheckpoint>> RunFolder::FindResumePoint(
    const v1::Job& job) const {
  GRADSUM_ASSIGN_OR_RETURN(std::optional<StoredCheckpoint> latest, checkpoints_.FindLatest());
  if (!latest) {
    if (HasContents(model_path()) ||
        (HasContents(metrics_path()) && !HasContents(path_ / "job.yaml"))) {
      return BadInput("--out ", path_.string(), " already holds a run, with no checkpoint to ",
                      "resume from; choose another folder, or remove this one");
    }
    return std::nullopt;
  }
  const std::vector<std::string> changes = IncompatibleChanges(latest->checkpoint.job(), job);
  if (!changes.empty()) {
    return BadInput("--out ", path_.string(), " holds a run that this job can't resume:\n",
                    absl::StrJoin(changes, "\n"), "\nUndo that, or choose another --out. To go on ",
                    "from its weights there, set init: ",
                    fs::absolute(latest->folder / "model.safetensors").string());
  }
  const int64_t taken = latest->checkpoint.position().steps();
  GRADSUM_ASSIGN_OR_RETURN(const Plan plan,
                           Plan::Create(job, latest->checkpoint.model().train().size()));
  if (taken > plan.total_steps()) {
    return BadInput("the job now has ", Counted(plan.total_steps(), "step"), ", but the run in ",
                    path_.string(), " has already taken ", taken);
  }
  LogInfo(absl::StrCat("resuming from ", latest->folder.string()));
  return latest;
}

absl::Status RunFolder::Describe(const v1::Job& job, const Address& address) const {
  if (!HasContents(metrics_path())) {
    GRADSUM_RETURN_IF_ERROR(WriteDurably(path_ / "job.yaml", JobToYaml(job)));
  }
  return WriteDurably(path_ / "address", address.ToString() + "\n");
}

absl::StatusOr<RunLogs> RunFolder::RewindTo(const v1::Position& position, const v1::Job& job,
                                            int64_t total_steps) {
  // Written afresh from the log, so that no rollback or crash can make the two differ.
  EventFiles events(path_ / "tensorboard");
  const auto [kept_bytes, reached] =
      MetricsLog::FindCut(metrics_path(), position.steps(), position.evaluation_due(),
                          [&](const nlohmann::ordered_json& line) { events.Add(line); });
  // This job is not going to make such results again.
  if (reached > total_steps || (reached > 0 && position.steps() == 0)) {
    LogWarning(absl::StrCat("the run had reached step ", reached, ", but ",
                            position.steps() == 0 ? "it has no checkpoint and starts over"
                                                  : "the job now ends before that"));
    for (const fs::path& file : {metrics_path(), model_path()}) {
      GRADSUM_RETURN_IF_ERROR(KeepAsPrevious(file));
    }
  }
  GRADSUM_RETURN_IF_ERROR(checkpoints_.SetAsideAfter(position.steps()));
  GRADSUM_RETURN_IF_ERROR(WriteDurably(path_ / "job.yaml", JobToYaml(job)));
  GRADSUM_ASSIGN_OR_RETURN(MetricsLog metrics, MetricsLog::Open(metrics_path(), kept_bytes));
  return RunLogs(std::move(metrics), std::move(events));
}

}  // namespace gradsum
