#include <future>
#include <vector>

#include "common/rpc/exchange_link.h"
#include "server/rpc/listener.h"
#include "server/rpc/shard_service.h"
#include "tests/support/sgd_shard.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// Three workers.
class ExchangeTest : public testing::Test {
 protected:
  ExchangeTest() {
    for (auto& link : links) link = MakeGrpcExchangeLink({listener->address()}, 0);
  }

  // It gives up after `patience` times kExchangePatience.
  std::future<std::vector<double>> Start(int rank, int attempt, const char* values,
                                         const char* label = "layer", int patience = 300) {
    const auto request = test::Proto<v1::ExchangeRequest>(
        "attempt: ", attempt, " rank: ", rank, " shares: 3 label: '", label, "' values: ", values);
    return std::async(std::launch::async, [=, this]() mutable {
      const auto response = links[rank]->Exchange(request, [&] { return --patience > 0; }).value();
      return std::vector(response.sums().begin(), response.sums().end());
    });
  }

  const std::shared_ptr<Shard> shard = test::MakeSgdShard(1, 1, [](const auto& /*report*/) {});
  std::unique_ptr<Listener> listener =
      *Listener::Start({"127.0.0.1"}, {}, {MakeShardService({.find = [this] { return shard; }})});
  std::array<std::unique_ptr<ExchangeLink>, 3> links;
};

TEST_F(ExchangeTest, EveryWorkerGetsTheSumInTheOrderOfTheRanks) {
  for (int exchange = 0; exchange < 3; ++exchange) {
    // In any other order, the first sum would be 0.
    std::array answers = {Start(2, 1, "[1, 3]"), Start(1, 1, "[-1e30, 2]"),
                          Start(0, 1, "[1e30, 1]")};
    for (auto& answer : answers) EXPECT_THAT(answer.get(), ElementsAre(1, 6));
  }
}

TEST_F(ExchangeTest, EveryWorkerGetsTheOthersPartsOfAGatherInOrder) {
  const auto start = [&](int rank, const char* parts) {
    const auto request =
        test::Proto<v1::ExchangeRequest>("attempt: 1 rank: ", rank, " shares: 3 parts: ", parts);
    return std::async(std::launch::async, [=, this, patience = 300]() mutable {
      return links[rank]->Exchange(request, [&] { return --patience > 0; }).value().others();
    });
  };
  std::array answers = {start(2, "'d'"), start(1, "'c'"), start(0, "['a', 'b']")};
  EXPECT_THAT(answers[0].get().before(), ElementsAre("a", "b", "c"));
  const v1::OtherParts of_middle = answers[1].get();
  EXPECT_THAT(of_middle.before(), ElementsAre("a", "b"));
  EXPECT_THAT(of_middle.after(), ElementsAre("d"));
  EXPECT_THAT(answers[2].get().after(), ElementsAre("c", "d"));
}

TEST_F(ExchangeTest, ADropReleasesThoseThatWaitAndThoseThatComeLater) {
  auto early = Start(0, 1, "1", "layer", /*patience=*/1000);
  EXPECT_EQ(early.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  shard->Obey(test::Proto<v1::ServeResponse>("drop {attempt: 1}"));
  ASSERT_EQ(early.wait_for(std::chrono::seconds(30)), std::future_status::ready);
  EXPECT_THAT(early.get(), IsEmpty());
  EXPECT_THAT(Start(1, 1, "1").get(), IsEmpty());
}

TEST_F(ExchangeTest, DifferentLayersAreNeverAddedAndTheNextAttemptStartsAfresh) {
  std::array given_up = {Start(0, 1, "1", "left", 2), Start(1, 1, "1", "left", 2),
                         Start(2, 1, "1", "right", 2)};
  for (auto& answer : given_up) EXPECT_THAT(answer.get(), IsEmpty());
  std::array answers = {Start(0, 2, "10"), Start(1, 2, "20"), Start(2, 2, "30")};
  for (auto& answer : answers) EXPECT_THAT(answer.get(), ElementsAre(60));
}

TEST_F(ExchangeTest, AWorkerThatWaitsHearsThatTheShardIsGone) {
  const auto request = test::Proto<v1::ExchangeRequest>("attempt: 1 shares: 2 values: 1");
  int patience = 300;
  const auto stop_shard = [&] {
    listener.reset();
    return --patience > 0;
  };
  EXPECT_THAT(links[0]->Exchange(request, stop_shard),
              test::FailsWith(absl::StatusCode::kUnavailable, "shard 0"));
}

TEST_F(ExchangeTest, AStrayAttemptHoldsNoOtherUp) {
  EXPECT_THAT(Start(0, 1000, "1", "layer", 1).get(), IsEmpty());
  std::array answers = {Start(0, 2, "10"), Start(1, 2, "20"), Start(2, 2, "30")};
  for (auto& answer : answers) EXPECT_THAT(answer.get(), ElementsAre(60));
}

TEST_F(ExchangeTest, AnImpossibleRankIsRefused) {
  const auto request = test::Proto<v1::ExchangeRequest>("attempt: 1 rank: 2 shares: 2 values: 1");
  EXPECT_THAT(links[0]->Exchange(request, [] { return true; }),
              test::FailsWith(absl::StatusCode::kOutOfRange, "rank"));
}

}  // namespace
}  // namespace gradsum
