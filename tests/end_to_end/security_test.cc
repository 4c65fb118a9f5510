#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/end_to_end/harness/testbed.h"
#include "tests/end_to_end/reference/reference.h"
#include "tests/support/certificates.h"

namespace gradsum::test {
namespace {

using testing::HasSubstr;
using testing::Not;

TEST(SecurityTest, OnlyProcessesWithTheTokenGetInAndNoneShowsIt) {
  constexpr char kToken[] = "open-sesame";
  Testbed bed;
  const Args from_file = {"--token-file", bed.dir().Write("token", kToken + std::string("\r\n"))};
  Process& server = bed.StartServer({}, Concat({"--shards", "2"}, from_file));
  std::vector<Process*> all = {&bed.StartWorker({"--cpus", "1"}),
                               &bed.StartWorker({"--cpus", "1"}, {{"GRADSUM_TOKEN", "guess"}}),
                               &bed.StartShard()};
  for (Process* stranger : all) {
    EXPECT_EQ(stranger->Wait(), 2);
    EXPECT_THAT(stranger->Stderr(), HasSubstr("token"));
  }
  for (Process* member :
       {&bed.StartShard(from_file), &bed.StartWorker({"--cpus", "1"}, {{"GRADSUM_TOKEN", kToken}}),
        &server}) {
    all.push_back(member);
    EXPECT_EQ(member->Wait(), 0);
  }
  for (const Process* process : all) {
    EXPECT_THAT(process->Stdout() + process->Stderr(), Not(HasSubstr(kToken)));
  }
  for (const auto& file : std::filesystem::recursive_directory_iterator(bed.out())) {
    if (!file.is_regular_file()) continue;
    EXPECT_THAT(ReadFile(file), Not(HasSubstr(kToken)));
  }
}

TEST(SecurityTest, MutualTlsCoversTrainingCheckpointsAndResuming) {
  const CertificateAuthority authority;
  const Identity identity = authority.Issue("any");
  const Args trust = {"--tls-ca", authority.cert()};
  const Args client = Concat(trust, {"--tls-cert", identity.cert, "--tls-key", identity.key});
  const Args listener = Concat(client, {"--mutual-tls"});
  Testbed bed;
  for (const int64_t epochs : {1, 2}) {
    const Job job = {.epochs = epochs};
    Process& server = bed.StartServer(job, Concat({"--shards", "2"}, listener));
    Process& stranger = bed.StartWorker(Concat({"--cpus", "1"}, epochs == 1 ? Args() : trust));
    EXPECT_EQ(stranger.Wait(), 2);
    EXPECT_THAT(stranger.Stderr(), HasSubstr("client certificate"));
    bed.StartShard(listener);
    bed.StartWorker(Concat({"--cpus", "1"}, client));
    ASSERT_EQ(server.Wait(), 0);
    EXPECT_TRUE(EqualToRounding(ReadResults(bed.out()), TrainOnOneDevice(job)));
  }
}

}  // namespace
}  // namespace gradsum::test
