// Measures what moving gradients costs the processor, beside bare gRPC and plain TCP.

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <functional>
#include <stdexcept>

#include <CLI/CLI.hpp>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "bench/data_path/transport.h"
#include "common/base/process_setup.h"
#include "common/rpc/channel.h"
#include "common/tensor/guard.h"

namespace gradsum::bench {
namespace {

constexpr unsigned kDeadlineSeconds = 120;
constexpr int kWarmUpTrips = 5;

struct Measurement {
  double seconds = 0;
  // Both directions together.
  double gigabytes = 0;
  double client_cpu_seconds = 0;
  double server_cpu_seconds = 0;
};

// What the two ends and their parent share.
struct Board {
  std::atomic<int> port;
  Measurement measurement;
};

struct Contender {
  const char* name;
  std::function<std::unique_ptr<Transport>()> make;
  std::vector<Measurement> rounds;
};

double CpuSecondsOf(pid_t process) {
  clockid_t clock = 0;
  timespec time = {};
  if (clock_getcpuclockid(process, &clock) != 0 || clock_gettime(clock, &time) != 0) {
    throw std::runtime_error("the other end has stopped");
  }
  return absl::ToDoubleSeconds(absl::DurationFromTimespec(time));
}

// This process never uses gRPC itself, so it is free to fork.
pid_t Fork(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kDeadlineSeconds);
  const absl::Status status = Guard(body);
  absl::FPrintF(stderr, "error: %s\n", status.message());
  std::_Exit(1);
}

Measurement TimeRoundTrips(Transport& transport, pid_t server, double seconds) {
  for (int i = 0; i < kWarmUpTrips; ++i) transport.RoundTrip();
  Measurement total = {.client_cpu_seconds = -CpuSecondsOf(getpid()),
                       .server_cpu_seconds = -CpuSecondsOf(server)};
  for (const absl::Time start = absl::Now(); total.seconds < seconds;) {
    transport.RoundTrip();
    total.gigabytes += 2e-9 * kChunks * kChunkBytes;
    total.seconds = absl::ToDoubleSeconds(absl::Now() - start);
  }
  total.client_cpu_seconds += CpuSecondsOf(getpid());
  total.server_cpu_seconds += CpuSecondsOf(server);
  return total;
}

bool MeasureOnce(Contender& contender, Board& board, double seconds) {
  board.port = 0;
  const pid_t server = Fork([&] {
    ScheduleForThroughput();
    const std::unique_ptr<Transport> transport = contender.make();
    board.port = transport->Listen();
    while (true) pause();
  });
  const pid_t client = Fork([&] {
    PollConnectionsSeparately();
    const std::unique_ptr<Transport> transport = contender.make();
    while (board.port == 0) absl::SleepFor(absl::Milliseconds(10));
    transport->Connect(board.port);
    board.measurement = TimeRoundTrips(*transport, server, seconds);
    std::_Exit(0);
  });
  int status = -1;
  waitpid(client, &status, 0);
  kill(server, SIGKILL);
  waitpid(server, nullptr, 0);
  contender.rounds.push_back(board.measurement);
  return status == 0;
}

// The median over the rounds, and the range.
std::string Summary(const Contender& contender, double (*figure)(const Measurement&)) {
  std::vector<double> values(contender.rounds.size());
  std::ranges::transform(contender.rounds, values.begin(), figure);
  std::ranges::sort(values);
  return absl::StrFormat("%.2f (%.2f-%.2f)", values[values.size() / 2], values.front(),
                         values.back());
}

void Show(const std::vector<Contender>& contenders) {
  using M = const Measurement&;
  constexpr absl::string_view kRow = "%-16s %-20s %-22s %-18s %s\n";
  absl::PrintF(kRow, "", "CPU s/GB, both ends", "Gbit/s each way", "worker's cores",
               "shard's cores");
  for (const Contender& one : contenders) {
    absl::PrintF(
        kRow, one.name,
        Summary(one,
                [](M m) { return (m.client_cpu_seconds + m.server_cpu_seconds) / m.gigabytes; }),
        Summary(one, [](M m) { return m.gigabytes / 2 * 8 / m.seconds; }),
        Summary(one, [](M m) { return m.client_cpu_seconds / m.seconds; }),
        Summary(one, [](M m) { return m.server_cpu_seconds / m.seconds; }));
  }
}

int Main(int argc, char** argv) {
  int rounds = 7;
  double seconds = 2;
  int connections = 1;
  bool encrypted = false;
  CLI::App app("Sends 42 MB to another process on loopback, and as much back, again and again.");
  app.add_option("--rounds", rounds, "Turns for each transport")->check(CLI::Range(1, 1000));
  app.add_option("--seconds", seconds, "The length of a turn")->check(CLI::Range(0.01, 60.0));
  app.add_option("--connections", connections, "As for a worker")->check(CLI::Range(1, 64));
  app.add_flag("--encrypted", encrypted, "Use TLS for gRPC");
  CLI11_PARSE(app, argc, argv);

  SetUpProcess();
  const Network network = {encrypted ? ValueOrThrow(Credentials::OfThisUser()) : Credentials()};
  std::vector<Contender> contenders = {
      {"plain TCP", MakeTcp},
      {"bare gRPC", [&] { return MakeBareGrpc(network); }},
      {"gradsum, sum", [&] { return MakeGradsum(network, connections, /*sums_only=*/true); }},
      {"gradsum, AdamW", [&] { return MakeGradsum(network, connections, /*sums_only=*/false); }}};
  auto& board = *static_cast<Board*>(
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  for (int round = 0; round < rounds; ++round) {
    for (Contender& contender : contenders) {
      if (!MeasureOnce(contender, board, seconds)) return 1;
    }
  }
  Show(contenders);
  return 0;
}

}  // namespace
}  // namespace gradsum::bench

int main(int argc, char** argv) { return gradsum::bench::Main(argc, argv); }
