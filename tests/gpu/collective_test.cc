// Runs on whatever GPUs the environment gives, in a process for each of two ranks.

#include "worker/collective/collective.h"

#include <dlfcn.h>
#include <netdb.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <functional>
#include <set>
#include <string>
#include <thread>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <gmock/gmock.h>

#include "common/tensor/guard.h"
#include "worker/collective/host_collective.h"
#include "worker/devices/gpu_runtime.h"
#include "worker/devices/streams.h"

namespace gradsum {
namespace {

constexpr int kRanks = 2;
constexpr unsigned kDeadlineSeconds = 90;

struct Rank {
  int number;
  c10::Device device;
  Collective& collective;

  // Whole numbers that differ between the ranks, and whose sums are exact in any type.
  static at::Tensor ValuesOf(int number, int64_t size, at::ScalarType type = at::kFloat) {
    return at::arange(size).remainder(13).add(20 * number + 1).to(type);
  }
  at::Tensor Values(int64_t size, at::ScalarType type = at::kFloat) const {
    return ValuesOf(number, size, type).to(device);
  }
};

// The parameter asks for host memory in place of the GPUs' own way.
class GpuCollectiveTest : public testing::TestWithParam<bool> {
 protected:
  // This process never opens a GPU, so it is free to fork.
  static void OnEveryRank(const std::function<void(const Rank&)>& body) {
    int ends[kRanks];
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    pid_t children[kRanks];
    for (int number = 0; number < kRanks; ++number) {
      children[number] = fork();
      if (children[number] != 0) continue;
      alarm(kDeadlineSeconds);
      EXPECT_EQ(Guard([&] { RunRank(number, ends[number], body); }), absl::OkStatus());
      std::fflush(nullptr);
      std::_Exit(HasFailure() ? 1 : 0);
    }
    for (const pid_t child : children) {
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    }
  }

 private:
  static void RunRank(int number, int other, const std::function<void(const Rank&)>& body) {
    const GpuRuntime& runtime = *ValueOrThrow(LoadGpuRuntime());
    runtime.Open(number);
    std::unique_ptr<Interconnect> way = GetParam() ? nullptr : runtime.InterconnectFor({0, 1});
    if (!way) way = MakeHostInterconnect();
    const auto swap = [&](const std::string& own) {
      std::string theirs(1024, 0);
      EXPECT_EQ(write(other, own.data(), own.size()), std::ssize(own));
      theirs.resize(read(other, theirs.data(), theirs.size()));
      return number == 0 ? own : theirs;
    };
    const auto collective =
        way->Connect(swap(number == 0 ? way->MakeRendezvous() : "ready"), number, kRanks);
    body({number, runtime.DeviceOf(number), *collective});
    swap("done");
  }
};

TEST_P(GpuCollectiveTest, SumsGathersAndScatters) {
  OnEveryRank([](const Rank& rank) {
    const c10::StreamGuard guard(SideStream(rank.device));
    // The largest takes several turns through host memory.
    for (const auto& [size, type] :
         {std::pair(2, at::kLong), std::pair(6, at::kBFloat16), std::pair(10, at::kDouble),
          std::pair(2'500'002, at::kFloat)}) {
      SCOPED_TRACE(size);
      const at::Tensor first = Rank::ValuesOf(0, size, type);
      const at::Tensor second = Rank::ValuesOf(1, size, type);
      const at::Tensor sum = first.add(second);

      at::Tensor values = rank.Values(size, type);
      rank.collective.Sum(values);
      EXPECT_TRUE(values.cpu().equal(sum));

      // In place, as a bucket is.
      values = rank.Values(size, type);
      const at::Tensor slice = values.chunk(kRanks)[rank.number];
      rank.collective.ReduceScatter(values, slice);
      rank.collective.Gather(slice, values);
      EXPECT_TRUE(values.cpu().equal(sum));

      const at::Tensor all = at::empty({int64_t{kRanks} * size}, values.options());
      rank.collective.Gather(rank.Values(size, type), all);
      EXPECT_TRUE(all.cpu().equal(at::cat({first, second})));

      const at::Tensor part = at::empty({size / kRanks}, values.options());
      rank.collective.ReduceScatter(rank.Values(size, type), part);
      EXPECT_TRUE(part.cpu().equal(sum.chunk(kRanks)[rank.number]));
    }
  });
}

TEST_P(GpuCollectiveTest, AbortReleasesARankWhoseOtherNeverCalls) {
  OnEveryRank([](const Rank& rank) {
    const at::Tensor values = rank.Values(4);
    const auto sum_and_wait = [&] {
      rank.collective.Sum(values);
      CurrentStream(rank.device).synchronize();
      rank.collective.CheckHealth();
    };
    // Rank 1 may see the abort as early as in this call.
    const absl::Status first = Guard(sum_and_wait);
    if (rank.number == 1) return;
    EXPECT_EQ(first, absl::OkStatus());
    const std::jthread aborter([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      rank.collective.Abort();
    });
    EXPECT_EQ(Guard(sum_and_wait).code(), absl::StatusCode::kAborted);
  });
}

// The addresses of this process's IP sockets.
std::set<std::string> LocalAddresses() {
  std::set<std::string> addresses;
  for (int file = 0; file < 1024; ++file) {
    sockaddr_storage address = {};
    socklen_t size = sizeof(address);
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    char host[NI_MAXHOST] = {};
    if (getsockname(file, generic, &size) == 0 && address.ss_family != AF_UNIX &&
        getnameinfo(generic, size, host, sizeof(host), nullptr, 0, NI_NUMERICHOST) == 0) {
      addresses.insert(host);
    }
  }
  return addresses;
}

auto OnLoopback() { return testing::Each(testing::AnyOf("127.0.0.1", "::1")); }

TEST_P(GpuCollectiveTest, UsesNoAddressBeyondLoopback) {
  OnEveryRank([](const Rank& rank) {
    rank.collective.Sum(rank.Values(4));
    CurrentStream(rank.device).synchronize();
    EXPECT_THAT(LocalAddresses(), OnLoopback());
  });
}

// NCCL opens its first port with no GPU, so this runs the real library even beside the simulator.
[[noreturn]] void OpenNcclsPort() {
  setenv("NCCL_SOCKET_IFNAME", "^lo", /*replace=*/1);
  void* entry = dlsym(dlopen(kCudaRuntimeLibrary, RTLD_NOW), "GradsumGpuRuntime");
  reinterpret_cast<decltype(&GradsumGpuRuntime)>(entry)()->InterconnectFor({})->MakeRendezvous();
  EXPECT_THAT(LocalAddresses(), testing::AllOf(testing::Not(testing::IsEmpty()), OnLoopback()));
  std::fflush(nullptr);
  std::_Exit(testing::Test::HasFailure() ? 1 : 0);
}

TEST(NcclTest, ListensOnLoopbackWhateverTheClusterHasSet) {
#ifndef HAS_CUDA_LIBRARY
  GTEST_SKIP() << "this build has no GPU support";
#endif
  EXPECT_EXIT(OpenNcclsPort(), testing::ExitedWithCode(0), "");
}

INSTANTIATE_TEST_SUITE_P(Through, GpuCollectiveTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "HostMemory" : "TheGpus"; });

}  // namespace
}  // namespace gradsum
