#include "server/shard/table_slice.h"
#include "tests/support/sgd_shard.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

using test::IsOk;
using test::Proto;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Optional;

// The first of two shards of a table of zeros, in blocks of two rows. It has the rows 0, 1, 4, 5
// and so on, trains them by SGD with a learning rate of 1, and starts with version 1.
class ShardRowsTest : public testing::Test {
 protected:
  void Start(int64_t rows = 8, int64_t width = 1) {
    shard = *Shard::Create(
        Proto<v1::ShardSetup>("optimizer {algorithm: ALGORITHM_SGD defaults {lr: 1}} ",
                              "partition {shards: 2 chunk_size: 1 block_size: ", 2 * width,
                              " schema {tables {tensor {names: 't' dtype: DTYPE_F32 shape: [", rows,
                              ",", width, "]}}}}"),
        [this](const auto& report) { reports.push_back(report); });
    ASSERT_THAT(Push(1, 0, {}, {}), IsOk());
    reports.clear();
  }

  absl::StatusOr<v1::ServeRowsResponse> Ask(const std::string& request) const {
    return shard->ServeRows(Proto<v1::ServeRowsRequest>(request));
  }

  absl::Status Push(int attempt, int base, const std::vector<int64_t>& ids,
                    const std::vector<float>& values, int rank = 0, int shares = 1) const {
    v1::ServeRowsRequest request;
    *request.mutable_push()->mutable_header() = test::Header(attempt, base, 0, rank, shares);
    if (!ids.empty()) {
      v1::Rows& rows = *request.mutable_push()->mutable_gradients()->add_tables();
      rows.mutable_ids()->Assign(ids.begin(), ids.end());
      rows.set_values(values.data(), values.size() * sizeof(float));
    }
    return shard->ServeRows(request).status();
  }

  static std::vector<float> FloatsIn(const std::string& bytes) {
    return test::FloatsIn({reinterpret_cast<const std::byte*>(bytes.data()), bytes.size()});
  }

  std::vector<float> Rows(int version) const {
    return FloatsIn(Ask(absl::StrCat("fetch {version: ", version, " rows {ids: [0, 1, 4, 5]}}"))
                        ->rows()
                        .values());
  }

  std::shared_ptr<Shard> shard;
  std::vector<v1::ServeRequest> reports;
};

TEST_F(ShardRowsTest, RepeatedRowsAreSummedBeforeTheNormIsTaken) {
  Start();
  ASSERT_THAT(Push(2, 1, {4, 0, 4}, {1, 3, 1}, 1, 2), IsOk());
  EXPECT_THAT(reports, IsEmpty());
  ASSERT_THAT(Push(2, 1, {4}, {2}, 0, 2), IsOk());
  EXPECT_EQ(reports.at(0).updated().squared_norm(), 25);
  EXPECT_THAT(Rows(1), ElementsAre(0, 0, 0, 0));
  EXPECT_THAT(Rows(2), ElementsAre(-3, 0, -4, 0));
}

TEST_F(ShardRowsTest, ADroppedAttemptChangesNoRow) {
  Start();
  ASSERT_THAT(Push(2, 1, {0}, {100}), IsOk());
  ASSERT_THAT(Push(3, 1, {5}, {1}), IsOk());
  EXPECT_THAT(Rows(3), ElementsAre(0, 0, 0, -1));
  EXPECT_THAT(Ask("changes {version: 3 since: 1}")->rows().ids(), ElementsAre(5));
}

TEST_F(ShardRowsTest, AHeldVersionStaysReadableWhileTrainingGoesOn) {
  Start();
  ASSERT_THAT(Push(2, 1, {4}, {1}), IsOk());
  shard->Obey(test::Proto<v1::ServeResponse>("hold {version: 2}"));
  ASSERT_THAT(Push(3, 2, {4, 5}, {1, 1}), IsOk());
  ASSERT_THAT(Push(4, 3, {4}, {1}), IsOk());
  EXPECT_THAT(Rows(4), ElementsAre(0, 0, -3, -1));
  const v1::ChunkState block = *shard->ReadHeld(2, 2);
  EXPECT_THAT(FloatsIn(block.values()), ElementsAre(-1, 0));
  EXPECT_THAT(block.steps(), ElementsAre(1));
}

TEST_F(ShardRowsTest, AWholeTableComesInPages) {
  Start(/*rows=*/11, /*width=*/1 << 20);
  const v1::ServeRowsResponse first = *Ask("changes {version: 1}");
  EXPECT_THAT(first.rows().ids(), ElementsAre(0, 1, 4, 5));
  EXPECT_TRUE(first.more());
  const v1::ServeRowsResponse rest = *Ask("changes {version: 1 first_row: 6}");
  EXPECT_THAT(rest.rows().ids(), ElementsAre(8, 9));
  EXPECT_FALSE(rest.more());
}

TEST_F(ShardRowsTest, MalformedRequestsAreRefusedAndChangeNothing) {
  Start();
  for (const char* request :
       {"fetch {version: 1 rows {ids: 2}}", "fetch {version: 1 rows {ids: 8}}",
        "fetch {version: 1 rows {ids: -1}}", "fetch {version: 1 rows {table: 1}}",
        "fetch {version: 9}", "changes {version: 1 table: -1}",
        "changes {version: 1 first_row: 99}", "upload {attempt: 5 block {number: 1}}",
        "upload {attempt: 5 block {values: 'abc'}}", "push {}"}) {
    EXPECT_FALSE(Ask(request).ok()) << request;
  }
  EXPECT_FALSE(Push(2, 1, {0, 1}, {1}).ok());
  EXPECT_FALSE(Push(2, 1, {3}, {1}).ok());
  EXPECT_FALSE(Push(2, 1, {0}, {1}, 1, 1).ok());
  ASSERT_THAT(Push(2, 1, {1}, {1}), IsOk());
  EXPECT_THAT(Rows(2), ElementsAre(0, -1, 0, 0));
}

TEST(ChangeLogTest, ItSaysWhenItHasForgotten) {
  ChangeLog log(/*most_rows=*/2);
  log.Note(2, {7, 1});
  log.Note(4, {1, 3});
  EXPECT_THAT(log.ChangedAfter(1), Optional(ElementsAre(1, 3, 7)));
  log.Note(5, {9});
  EXPECT_EQ(log.ChangedAfter(1), std::nullopt);
  EXPECT_THAT(log.ChangedAfter(2), Optional(ElementsAre(1, 3, 9)));
  EXPECT_THAT(log.ChangedAfter(5), Optional(IsEmpty()));
}

}  // namespace
}  // namespace gradsum
