#include "server/run_folder/run_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <random>
#include <system_error>

#include "common/base/checksum.h"
#include "common/base/durable_file.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/config/job_file.h"
#include "common/layout/layout.h"
#include "common/layout/stored_tensors.h"
#include "common/layout/tensor_spec.h"
#include "common/protocol/plan.h"
#include "server/run_folder/allowed_changes.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

constexpr char kIdFile[] = ".id";
constexpr char kLineageFile[] = ".lineage";

bool HasContents(const fs::path& file) {
  std::error_code missing;
  return fs::file_size(file, missing) > 0 && !missing;
}

std::string FirstLine(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

uint64_t DrawRunId() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1)(entropy);
}

// A job.yaml that JobToYaml didn't write is the user's own, perhaps the very job being run.
const char* FindUsersFile(const fs::path& folder) {
  if (HasContents(folder / "job.yaml") &&
      !FirstLine(folder / "job.yaml").starts_with(kWrittenJobMark)) {
    return "a job.yaml";
  }
  if (HasContents(folder / "address") && !Address::Parse(FirstLine(folder / "address")).ok()) {
    return "a file named address";
  }
  std::error_code absent;
  return fs::is_directory(folder / "model.safetensors", absent) ? "a folder named model.safetensors"
                                                                : nullptr;
}

// model.safetensors is copied to model.previous.safetensors, or else model.previous.2.safetensors.
absl::Status KeepAsPrevious(const fs::path& file) {
  if (!HasContents(file)) return absl::OkStatus();
  const std::string extension = file.extension();
  fs::path copy = fs::path(file).replace_extension(".previous" + extension);
  std::error_code error;
  for (int number = 2; fs::exists(copy, error); ++number) {
    copy = fs::path(file).replace_extension(absl::StrCat(".previous.", number, extension));
  }
  fs::copy_file(file, copy, error);
  if (error) {
    return absl::InternalError(absl::StrCat("can't write ", copy.string(), ": ", error.message()));
  }
  LogInfo(absl::StrCat("kept ", copy.string()));
  return absl::OkStatus();
}

// Checks that the folder can hold a file of `largest` bytes and `all` bytes in total. Writes none.
absl::Status TryWriting(const fs::path& folder, int64_t largest, int64_t all) {
  std::string name = folder / ".trial-XXXXXX";
  const UniqueFd file(mkostemp(name.data(), O_CLOEXEC));
  if (!file.valid() || unlink(name.c_str()) != 0 || ftruncate(file.get(), largest) != 0) {
    return BadInput(folder.string(), " can't be written: ", strerror(errno));
  }
  return CheckRoom(folder, all);
}

}  // namespace

absl::StatusOr<std::unique_ptr<RunFolder>> RunFolder::Claim(const fs::path& path, bool lock) {
  if (const char* file = FindUsersFile(path)) {
    return BadInput("--out ", path.string(), " has ", file,
                    " that the run would overwrite; choose another folder");
  }
  GRADSUM_ASSIGN_OR_RETURN(FolderClaim claim, FolderClaim::Take(path, lock));
  uint64_t run_id = 0;
  std::ifstream(claim.path() / kIdFile) >> run_id;
  if (run_id == 0) run_id = DrawRunId();
  return std::unique_ptr<RunFolder>(new RunFolder(std::move(claim), run_id));
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  fs::remove(path_ / "address", ignored);
}

absl::StatusOr<std::optional<StoredCheckpoint>> RunFolder::FindResumePoint(
    const v1::Job& job, const std::set<std::string>& allowed_changes) {
  GRADSUM_ASSIGN_OR_RETURN(std::optional<StoredCheckpoint> latest, checkpoints_.FindLatest());
  if (!latest) {
    if (HasContents(model_path()) ||
        (HasContents(metrics_path()) && !HasContents(path_ / "job.yaml"))) {
      return BadInput("--out ", path_.string(), " already holds a run, with no checkpoint to ",
                      "resume from; choose another folder, or remove this one");
    }
    const bool is_starting = address_.empty();
    if (is_starting && Summarize(path_ / "job.yaml").value_or(FileSummary()).checksum !=
                           Checksum(JobToYaml(job))) {
      run_id_ = DrawRunId();
    }
    return std::nullopt;
  }
  const v1::Checkpoint& checkpoint = latest->checkpoint;
  if (const absl::Status status = CheckMayResume(checkpoint, job, allowed_changes); !status.ok()) {
    std::error_code ignored;
    return BadInput("--out ", path_.string(),
                    " holds a run that this job can't resume:", status.message(),
                    ". To start from its weights there, set init: ",
                    fs::canonical(latest->folder / "model.safetensors", ignored).string());
  }
  // With other data, only a worker can tell how many steps there are.
  if (!allowed_changes.contains("data")) {
    GRADSUM_RETURN_IF_ERROR(
        WithContext(Plan::Resume(job, checkpoint.model().train(), checkpoint).status(), "--out ",
                    path_.string()));
  }
  LogInfo(absl::StrCat("resuming from ", latest->folder.string()));
  return latest;
}

absl::Status RunFolder::Describe(const v1::Job& job, const Address& address) {
  job_yaml_ = JobToYaml(job);
  address_ = address.ToString();
  return WriteNames();
}

absl::Status RunFolder::WriteNames() const {
  if (!HasContents(metrics_path())) {
    GRADSUM_RETURN_IF_ERROR(WriteDurably(path_ / "job.yaml", job_yaml_));
  }
  GRADSUM_RETURN_IF_ERROR(WriteDurably(path_ / kIdFile, absl::StrCat(run_id_, "\n")));
  return WriteDurably(path_ / "address", address_ + "\n");
}

Lineage RunFolder::ReadLineage() const {
  Lineage lineage;
  uint64_t incarnation = 0;
  int64_t number = 0;
  std::ifstream(path_ / kLineageFile) >> lineage.incarnation >> incarnation >> number;
  lineage.adopted.set_incarnation(incarnation);
  lineage.adopted.set_number(number);
  return lineage;
}

absl::Status RunFolder::WriteLineage(const Lineage& lineage) const {
  if (lineage.incarnation == 0 && !HasContents(path_ / kLineageFile)) return absl::OkStatus();
  return WriteDurably(path_ / kLineageFile,
                      absl::StrCat(lineage.incarnation, " ", lineage.adopted.incarnation(), " ",
                                   lineage.adopted.number(), "\n"));
}

void RunFolder::Follow() {
  if (!claim_.Follow()) return;
  // If these writes fail, so does the caller's write that follows.
  WriteDurably(path_ / "job.yaml", job_yaml_).IgnoreError();
  WriteNames().IgnoreError();
}

absl::Status RunFolder::TryOutputs(const TrainingBegins& begins, const v1::Job& job) const {
  const v1::Schema& schema = begins.model.schema();
  const std::vector<v1::TensorSpec> trained = ShardedTensors(schema);
  const int64_t model = StoredBytes(trained) + StoredBytes(schema.untrained());
  GRADSUM_RETURN_IF_ERROR(
      WithContext(TryWriting(path_, model, model), "the final model could not be saved"));
  if (!job.checkpoint().enabled() ||
      (begins.total_steps > 0 && begins.position.steps() == begins.total_steps)) {
    return absl::OkStatus();
  }
  v1::Partition partition;
  *partition.mutable_schema() = schema;
  const ShardedState sharded = ShardedState::Of(job, partition);
  // A resumed run has its frozen weights already.
  int64_t bytes = begins.position.steps() == 0 ? StoredBytes(schema.untrained()) : 0;
  for (int i = 0; i < std::ssize(trained); ++i) {
    bytes += ByteCount(WeightsOf(trained[i])) * (1 + std::ssize(sharded.ArraysOf(i)));
  }
  std::error_code absent;
  const fs::path folder = path_ / "checkpoints";
  return WithContext(TryWriting(exists(symlink_status(folder, absent)) ? folder : path_,
                                std::max(model, bytes - model), bytes),
                     "no checkpoint could be saved");
}

absl::StatusOr<RunLogs> RunFolder::RewindTo(const TrainingBegins& begins, const v1::Job& job) {
  if (!std::exchange(outputs_tried_, true)) GRADSUM_RETURN_IF_ERROR(TryOutputs(begins, job));
  const v1::Position& position = begins.position;
  // First, so that no state from a step that is about to be cut from the log can count again.
  GRADSUM_RETURN_IF_ERROR(WriteLineage(begins.lineage));
  GRADSUM_RETURN_IF_ERROR(MetricsLog::Complete(metrics_path(), begins.records));
  // Written afresh from the log, so that no rollback or crash can make the two differ.
  EventFiles events(path_ / "tensorboard");
  // A job that starts over keeps no evaluation that an earlier job made at its start.
  const bool cuts_evaluation =
      position.evaluation_due() || (position.steps() == 0 && !job.evaluation().at_start());
  const auto [kept_bytes, reached, unbroken] =
      MetricsLog::FindCut(metrics_path(), position.steps(), cuts_evaluation,
                          [&](const nlohmann::json& line) { events.Add(line); });
  if (unbroken < position.steps()) {
    LogWarning(absl::StrCat(metrics_path().string(), " has a gap: it lacks step ", unbroken + 1,
                            ", and perhaps others up to step ", position.steps()));
  }
  // Copy the earlier results aside, since this job is not going to make them again.
  if ((begins.total_steps > 0 && reached > begins.total_steps) ||
      (reached > 0 && position.steps() == 0)) {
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
