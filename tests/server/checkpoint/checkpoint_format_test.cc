#include <cstring>

#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>
#include <nlohmann/json.hpp>
#include <xxhash.h>

#include "tests/server/checkpoint/store_fixture.h"

namespace gradsum {
namespace {

using absl::StatusCode;
using nlohmann::json;
using test::FailsWith;
using test::IsOk;
using ::testing::ElementsAre;

constexpr char kModel[] = "step-00000500/model.safetensors";
constexpr char kOptimizer[] = "step-00000500/optimizer.safetensors";
constexpr char kManifest[] = "step-00000500/manifest.json";

uint64_t Hash(const std::string& bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }
std::string HexHash(const std::string& bytes) { return absl::StrFormat("%016x", Hash(bytes)); }

// Each tensor of a safetensors file as its dtype, shape and bytes.
using Tensors = std::map<std::string, std::string>;

Tensors Parse(const std::string& file) {
  uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof length);
  const json header = json::parse(file.substr(8, length));
  Tensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const size_t begin = entry["data_offsets"][0];
    const size_t end = entry["data_offsets"][1];
    tensors[name] = entry["dtype"].get<std::string>() + entry["shape"].dump() +
                    file.substr(8 + length + begin, end - begin);
  }
  return tensors;
}

std::string Floats(const std::string& shape, const std::string& name, int row, int count) {
  std::string tensor = "F32" + shape;
  for (int i = 0; i < count; ++i) test::Append(test::ValueAt(500, name, row, i), tensor);
  return tensor;
}

class CheckpointFormatTest : public test::StoreFixture {
 protected:
  // As another release would write it: with a checksum that fits.
  void EditManifest(const std::string& from, const std::string& to) const {
    const std::string text = Read(kManifest);
    const std::string rest = absl::StrReplaceAll(text.substr(text.find('\n') + 1), {{from, to}});
    Put(kManifest, "{ \"checksum\": \"" + HexHash(rest) + "\",\n" + rest);
  }
};

TEST_F(CheckpointFormatTest, ModelFileIsTheStateDictWithExactWeights) {
  ASSERT_EQ(Write(500).value(), root_ / "step-00000500");
  EXPECT_THAT(Names(), ElementsAre("step-00000500"));
  EXPECT_THAT(Names("step-00000500"),
              ElementsAre("manifest.json", "model.safetensors", "optimizer.safetensors"));
  EXPECT_EQ(Parse(Read(kModel)), (Tensors{{"embed", Floats("[5,3]", "embed", 0, 15)},
                                          {"head", Floats("[5,3]", "embed", 0, 15)},
                                          {"none", "F32[0,4]"},
                                          {"half", Floats("[7]", "half", 0, 7)},
                                          {"scale", Floats("[]", "scale", 0, 1)},
                                          {"count", "I64[]01234567"},
                                          {"unused", "F32[0]"},
                                          {"frozen", "F16[3]aabbcc"},
                                          {"also_frozen", "F16[3]aabbcc"}}));
}

TEST_F(CheckpointFormatTest, OptimizerFileHasEachParametersArraysAndStepCount) {
  WriteSteps({500});
  Tensors expected;
  const auto add = [&](const std::string& name, const std::string& shape, int count) {
    expected[name + ".exp_avg"] = Floats(shape, name, 1, count);
    expected[name + ".exp_avg_sq"] = Floats(shape, name, 2, count);
    const int64_t steps = count > 0 ? test::UpdatesOf(500, name) : 0;
    expected[name + ".step"] = "I64[]" + std::string(reinterpret_cast<const char*>(&steps), 8);
  };
  add("embed", "[5,3]", 15);
  add("none", "[0,4]", 0);
  add("half", "[7]", 7);
  add("scale", "[]", 1);
  EXPECT_EQ(Parse(Read(kOptimizer)), expected);
}

TEST_F(CheckpointFormatTest, ManifestIsReadableJsonWithChecksums) {
  checkpoint_.mutable_job()->set_batch_size(8);
  WriteSteps({500});
  const std::string text = Read(kManifest);
  json manifest = json::parse(text);
  EXPECT_EQ(manifest["format_version"], 4);
  EXPECT_EQ(manifest["checksum"], HexHash(text.substr(text.find('\n') + 1)));
  EXPECT_EQ(manifest["checkpoint"]["job"]["batch_size"], "8");
  for (const std::string name : {"model.safetensors", "optimizer.safetensors"}) {
    const std::string bytes = Read("step-00000500/" + name);
    EXPECT_EQ(manifest["files"][name],
              (json{{"bytes", bytes.size()}, {"checksum", HexHash(bytes)}}));
  }
}

TEST_F(CheckpointFormatTest, NothingDependsOnThePartition) {
  const std::vector<ShardedState> layouts = {Sharded(), Sharded(1, 1000, {3, 2, 1, 0}),
                                             Sharded(3, 1, {1, 3, 0, 2}),
                                             Sharded(64, 7, {2, 0, 3, 1})};
  std::vector<std::string> manifests;
  for (const ShardedState& written : layouts) {
    std::filesystem::remove_all(root_);
    ASSERT_THAT(Write(500, written), IsOk());
    manifests.push_back(Read(kManifest));
    for (const ShardedState& read : layouts) EXPECT_EQ(ExpectResumesFrom(500, read), "");
  }
  EXPECT_THAT(manifests, testing::Each(manifests[0]));
}

TEST_F(CheckpointFormatTest, ALargeTensorWithNoOptimizerArraysRoundTrips) {
  ShardedState sharded = Sharded(2, 30'000);
  sharded.array_names.clear();
  sharded.partition.mutable_schema()->mutable_parameters(2)->set_shape(0, 100'003);
  *checkpoint_.mutable_model()->mutable_schema() = sharded.partition.schema();
  ASSERT_THAT(Write(500, sharded), IsOk());
  EXPECT_EQ(json::parse(Read(kManifest))["files"]["model.safetensors"]["checksum"],
            HexHash(Read(kModel)));
  sharded.partition.set_chunk_size(4099);
  ExpectResumesFrom(500, sharded);
}

TEST_F(CheckpointFormatTest, SettingsPositionAndUntrainedTensorsComeBackExactly) {
  checkpoint_.MergeFrom(test::Proto<v1::Checkpoint>(R"(
      job {task: "é😀<\n\"" folder: "/caf\xe9" seed: 18446744073709551615 precision: PRECISION_FP16
           clip_grad_norm: 0.30000000000000004 origins {key: "task" value: "job.yaml:1"}
           optimizer {defaults {lr: 1e22 eps: 1e-300 alpha: 123456789012345678}}}
      model {warnings: "\xff\0" source_hash: 18446744073709551614 untrained_hashes: [1, 2, 3]}
      position {evaluation_due: true loss_scale {value: 65536} best {value: -inf}})"));
  WriteSteps({500});
  const StoredCheckpoint stored = store_.FindLatest().value().value_or(StoredCheckpoint());
  ASSERT_EQ(stored.untrained.size(), 3);
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(*stored.untrained[i], *Untrained()[i]);
    checkpoint_.mutable_model()->set_untrained_hashes(i, Hash(*Untrained()[i]));
  }
  EXPECT_EQ(stored.checkpoint.DebugString(), checkpoint_.DebugString());
}

TEST_F(CheckpointFormatTest, ANewerReleasesCheckpointIsRefusedRatherThanSkipped) {
  WriteSteps({400, 500});
  const std::string original = Read(kManifest);
  EditManifest("\"format_version\": 4", "\"format_version\": 5");
  EXPECT_THAT(store_.FindLatest(),
              FailsWith(StatusCode::kInvalidArgument, "newer gradsum (its format is 5"));
  Put(kManifest, original);
  EditManifest("\"position\": {", "\"position\": {\"new_key\": 1,");
  EXPECT_THAT(store_.FindLatest(), FailsWith(StatusCode::kInvalidArgument, "new_key"));
}

TEST_F(CheckpointFormatTest, ReadingStopsAtAnotherModelOrAFailingTarget) {
  WriteSteps({500});
  const auto read = [&](const ShardedState& sharded) {
    return CheckpointStore::ReadChunks(
        store_.FindLatest().value().value_or(StoredCheckpoint()), sharded,
        [](int64_t, const v1::ChunkState&) { return absl::UnavailableError("gone"); });
  };
  EXPECT_THAT(read(Sharded()), FailsWith(StatusCode::kUnavailable, "gone"));
  EXPECT_THAT(read(Sharded(1, 4, {0, 1, 2})),
              FailsWith(StatusCode::kFailedPrecondition, "4 trained parameters, not 3"));
  ShardedState wider = Sharded();
  wider.partition.mutable_schema()->mutable_parameters(0)->set_shape(0, 6);
  EXPECT_THAT(read(wider), FailsWith(StatusCode::kDataLoss, "no tensor \"embed\" of F32 [6, 3]"));
}

}  // namespace
}  // namespace gradsum
