#pragma once

#include <cstdint>
#include <filesystem>
#include <list>
#include <string>

#include "tests/end_to_end/harness/job.h"
#include "tests/end_to_end/harness/process.h"
#include "tests/end_to_end/harness/reserved_port.h"
#include "tests/end_to_end/harness/results.h"
#include "tests/end_to_end/problems/gate.h"
#include "tests/support/scratch_dir.h"

namespace gradsum::test {

// The paths of the programs that users run.
extern const char* const kGradsum;
extern const char* const kServer;
extern const char* const kWorker;
// `gradsum`, with the test tasks.
extern const char* const kTestGradsum;

// Makes a worker use gRPC, as it would from another host.
inline constexpr const char* kOverTheNetwork = "--no-shared-memory";
inline constexpr const char* kAnyPort = "127.0.0.1:0";

struct Layout {
  int workers = 1;
  int devices = 1;
  int shards = 1;
  // So small that the test models span many chunks and buckets.
  int chunk_size = 7;
  int bucket_size = 30;
  bool shared_memory = true;
};

// The folder and the processes of one run. Processes live as long as it does, so that any failure
// of the test shows their output.
class Testbed {
 public:
  const ScratchDir& dir() const { return dir_; }
  std::filesystem::path out() const { return dir_.path() / "run"; }
  Gate gate() const { return Gate(dir_.path()); }
  std::filesystem::path WriteJob(const Job& job) const;

  Process& Start(const Args& command, const Process::Options& options = {});

  // The rest run kTestGradsum.
  Process& StartTrain(const Job& job, const Args& flags, const Process::Options& options = {});
  Process& StartTrain(const Job& job, const Layout& layout);
  // Throws unless `train` exits 0.
  Results Train(const Job& job, const Layout& layout);

  // Returns once the server listens. Every server gets the same address, which the others join.
  Process& StartServer(const Job& job, const Args& flags = {}, const Environment& environment = {});
  Process& StartShard(const Args& flags = {}, const Environment& environment = {});
  Process& StartWorker(const Args& flags, const Environment& environment = {});

  // Waits for `server` to publish its address in out().
  std::string AwaitAddress(Process& server) const;
  void AwaitRecords(Process& server, int64_t count) const;
  // Makes a process send itself `signal` when it comes to a FaultPoint for the `count`th time.
  Environment WithFault(const std::string& point, int count, int signal) const;
  void AwaitFault() const;
  void AwaitGate(Process& process) const;

 private:
  ScratchDir dir_;
  ReservedPort port_;
  std::list<Process> processes_;
};

// Makes one worker's task differ from the job's. `name` is one of kKnobNames.
Environment WithKnob(const std::string& name, int64_t value);

bool ShowsStackTrace(const Process& process);

}  // namespace gradsum::test
