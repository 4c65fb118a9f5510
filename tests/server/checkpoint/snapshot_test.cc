#include <functional>
#include <limits>

#include "common/layout/stored_tensors.h"
#include "server/checkpoint/model_file.h"
#include "server/checkpoint/safetensors_reader.h"
#include "server/checkpoint/stored_snapshot.h"
#include "server/checkpoint/untrained_cache.h"
#include "tests/server/checkpoint/store_fixture.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using test::FailsWith;
using test::IsOk;
using ::testing::ElementsAre;

// By first name.
using Values = std::map<std::string, std::string>;

v1::TensorSpec Spec(const std::string& text) { return test::Proto<v1::TensorSpec>(text); }

template <typename T>
std::string Raw(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

struct FakeSnapshot final : SnapshotSource {
  void AddModel(const v1::TensorSpec& spec, const std::string& values) {
    *listed.add_model() = spec;
    bytes += values;
  }
  void AddOptimizer(const v1::TensorSpec& spec, const std::string& values) {
    *listed.add_optimizer() = spec;
    bytes += values;
  }

  const v1::SnapshotHeader& header() const override { return listed; }
  absl::Status Read(absl::Span<char> place) override {
    EXPECT_LE(place.size(), kSnapshotPartBytes);
    if (place.size() > bytes.size() - offset) return absl::UnavailableError("the worker left");
    offset += bytes.copy(place.data(), place.size(), offset);
    return absl::OkStatus();
  }

  v1::SnapshotHeader listed;
  std::string bytes;
  size_t offset = 0;
};

Values ValuesOf(SnapshotSource& snapshot) {
  Values values;
  for (const auto* specs : {&snapshot.header().model(), &snapshot.header().optimizer()}) {
    for (const v1::TensorSpec& spec : *specs) {
      std::string& bytes = values[spec.names(0)] = std::string(ByteCount(spec), '\0');
      EXPECT_THAT(snapshot.Read(absl::MakeSpan(bytes)), IsOk());
    }
  }
  return values;
}

class SnapshotTest : public test::StoreFixture {
 protected:
  SnapshotTest() { on_devices_.partition.set_sums_only(true); }

  const v1::Schema& schema() const { return checkpoint_.model().schema(); }

  // What ChunksAt(step) holds, with the parameters in another order.
  FakeSnapshot SnapshotAt(int64_t step, bool has_untrained = true) const {
    FakeSnapshot snapshot;
    for (int i = 0; i < schema().untrained_size(); ++i) {
      snapshot.listed.add_untrained_hashes(i + 1);
      if (has_untrained) snapshot.AddModel(schema().untrained(i), *Untrained()[i]);
    }
    const auto row = [&](const v1::TensorSpec& spec, int index) {
      std::string bytes;
      for (int64_t i = 0; i < ElementCount(spec); ++i) {
        test::Append(test::ValueAt(step, spec.names(0), index, i), bytes);
      }
      return bytes;
    };
    for (const int i : {3, 0, 2, 1}) {
      snapshot.AddModel(WeightsOf(schema().parameters(i)), row(schema().parameters(i), 0));
    }
    for (const v1::TensorSpec& spec : schema().parameters()) {
      const int64_t updates = ElementCount(spec) > 0 ? test::UpdatesOf(step, spec.names(0)) : 0;
      snapshot.AddOptimizer(StepCountOf(spec), Raw<int64_t>({updates}));
      snapshot.AddOptimizer(ArrayOf(spec, "exp_avg"), row(spec, 1));
      snapshot.AddOptimizer(ArrayOf(spec, "exp_avg_sq"), row(spec, 2));
    }
    return snapshot;
  }

  absl::Status Save(int64_t step, FakeSnapshot snapshot) {
    checkpoint_.mutable_position()->set_steps(step);
    const absl::StatusOr<UntrainedBytes> untrained = cache_.Read(schema(), snapshot);
    if (!untrained.ok()) return untrained.status();
    absl::Status status =
        store_.Write(checkpoint_, *untrained, on_devices_, tables_, {.keep = keep_}, &snapshot)
            .status();
    EXPECT_TRUE(!status.ok() || snapshot.offset == snapshot.bytes.size());
    return status;
  }

  // From now on the model is `text`, and the task has its own optimizer.
  void UseOwnOptimizer(const std::string& text) {
    v1::Partition partition = on_devices_.partition;
    *partition.mutable_schema() = test::Proto<v1::Schema>(text);
    partition.set_block_size(4);
    *checkpoint_.mutable_model()->mutable_schema() = partition.schema();
    on_devices_ = ShardedState::Of(checkpoint_.job(), partition);
  }

  StoredCheckpoint Latest() { return store_.FindLatest().value().value_or(StoredCheckpoint()); }

  std::string FinalValuesOf(const v1::TensorSpec& spec) {
    const fs::path path = scratch_.path() / "final.safetensors";
    EXPECT_THAT(WriteModelFile(path, Latest()), IsOk());
    std::string bytes(ByteCount(spec), '\0');
    EXPECT_THAT(SafetensorsReader::Open(path).value().Read(spec, 0, absl::MakeSpan(bytes)), IsOk());
    return bytes;
  }

  void ExpectOnlyStepOneIsLeft() {
    EXPECT_THAT(Names(), ElementsAre("step-00000001"));
    EXPECT_EQ(ExpectResumesFrom(1), "");
  }

  ShardedState on_devices_ = Sharded();
  CheckpointStore::ChunkSource tables_ = [](int64_t) { return absl::InternalError("asked"); };
  UntrainedCache cache_;
};

TEST_F(SnapshotTest, GivesTheSameFilesAsChunksDo) {
  const auto files = [&] {
    return Read("step-00000001/model.safetensors") + Read("step-00000001/optimizer.safetensors");
  };
  WriteSteps({1});
  const std::string from_chunks = files();
  fs::remove_all(root_);
  ASSERT_THAT(Save(1, SnapshotAt(1)), IsOk());
  EXPECT_EQ(files(), from_chunks);
  ExpectOnlyStepOneIsLeft();
}

TEST_F(SnapshotTest, ComesBackFromItsCheckpoint) {
  FakeSnapshot snapshot = SnapshotAt(1);
  for (int i = 0; i < 11; ++i) {
    snapshot.AddOptimizer(Spec(absl::StrCat("names: 'gradsum.state.", i, "' dtype: DTYPE_U8")),
                          Raw<char>({static_cast<char>(i)}));
  }
  checkpoint_.set_task_state("{}");
  (*checkpoint_.mutable_attributes())["calls"] = "3";
  ASSERT_THAT(Save(1, snapshot), IsOk());

  const auto stored = OpenStoredSnapshot(Latest(), {}).value();
  fs::remove_all(root_);
  EXPECT_EQ(ValuesOf(*stored), ValuesOf(snapshot));
  EXPECT_EQ(stored->header().optimizer().rbegin()->names(0), "gradsum.state.10");
  EXPECT_EQ(stored->header().task_state(), "{}");
  EXPECT_EQ(stored->header().attributes().at("calls"), "3");
  char more = 0;
  EXPECT_THAT(stored->Read({&more, 1}), FailsWith(StatusCode::kDataLoss, "no more"));
}

TEST_F(SnapshotTest, AStoredOneLeavesOutKnownTensorsAndReadsAcrossTensors) {
  WriteSteps({1});
  const StoredCheckpoint stored = Latest();
  const std::vector<uint64_t> known = {0, 1, stored.checkpoint.model().untrained_hashes(2)};
  const auto snapshot = OpenStoredSnapshot(stored, known).value();
  EXPECT_EQ(snapshot->header().model_size(), 2 + 4);
  EXPECT_EQ(snapshot->header().untrained_hashes_size(), 3);
  std::string bytes(12, '\0');
  ASSERT_THAT(snapshot->Read(absl::MakeSpan(bytes)), IsOk());
  EXPECT_EQ(bytes, "01234567" + Raw<float>({test::ValueAt(1, "embed", 0, 0)}));
}

TEST_F(SnapshotTest, AParameterJustUnfrozenKeepsItsTypeAndHasNoState) {
  checkpoint_.mutable_job()->add_unfrozen("frozen");
  WriteSteps({1});
  const Values values = ValuesOf(*OpenStoredSnapshot(Latest(), {}).value());
  EXPECT_EQ(values.at("frozen"), "aabbcc");
  EXPECT_FALSE(values.contains("frozen.step"));
  EXPECT_EQ(FinalValuesOf(schema().untrained(2)), "aabbcc");
}

TEST_F(SnapshotTest, TheCacheKeepsTheStringsOfUnchangedTensors) {
  const auto read = [&](FakeSnapshot snapshot) { return cache_.Read(schema(), snapshot); };
  EXPECT_THAT(read(SnapshotAt(1, false)), FailsWith(StatusCode::kDataLoss, "leaves out \"count\""));
  const UntrainedBytes first = read(SnapshotAt(1)).value();
  EXPECT_EQ(read(SnapshotAt(2)).value(), first);

  FakeSnapshot cut = SnapshotAt(2);
  cut.bytes = "changed!aa";
  EXPECT_THAT(read(cut), FailsWith(StatusCode::kUnavailable, "left"));
  EXPECT_EQ(read(SnapshotAt(2, false)).value(), first);

  FakeSnapshot written = SnapshotAt(2, false);
  written.listed.set_untrained_hashes(0, 0);
  EXPECT_THAT(read(written), FailsWith(StatusCode::kDataLoss, "leaves out \"count\""));
}

TEST_F(SnapshotTest, ATruncatedOneLeavesTheOlderCheckpoint) {
  SetKeep(1);
  ASSERT_THAT(Save(1, SnapshotAt(1)), IsOk());
  const size_t size = SnapshotAt(2).bytes.size();
  for (const int64_t step : {1, 2}) {
    for (const size_t kept : {size_t{3}, size_t{30}, size / 2, size - 1}) {
      FakeSnapshot snapshot = SnapshotAt(2);
      snapshot.bytes.resize(kept);
      EXPECT_THAT(Save(step, snapshot), FailsWith(StatusCode::kUnavailable, "left"));
      ExpectOnlyStepOneIsLeft();
    }
  }
}

TEST_F(SnapshotTest, AMalformedOneLeavesTheOlderCheckpoint) {
  SetKeep(1);
  WriteSteps({1});
  using Edit = std::function<void(v1::SnapshotHeader&)>;
  const auto add = [](const std::string& text) -> Edit {
    return [text](v1::SnapshotHeader& header) { *header.add_optimizer() = Spec(text); };
  };
  // The model's entries are count, unused, frozen, scale, embed, half and none.
  const std::vector<Edit> edits = {
      [](auto& header) { header.add_untrained_hashes(1); },
      [](auto& header) { header.mutable_model()->SwapElements(0, 2); },
      [](auto& header) { header.mutable_model()->RemoveLast(); },
      [](auto& header) { *header.add_model() = header.model(3); },
      [](auto& header) { header.mutable_model(2)->set_shape(0, 1LL << 50); },
      [](auto& header) { header.mutable_model(3)->clear_names(); },
      [](auto& header) { header.mutable_model(4)->set_dtype(v1::DTYPE_I32); },
      [](auto& header) { header.mutable_model(5)->set_dtype(v1::DTYPE_BF16); },
      [](auto& header) { header.clear_optimizer(); },
      [](auto& header) { header.mutable_optimizer()->RemoveLast(); },
      [](auto& header) { header.mutable_optimizer(1)->add_shape(2); },
      add("dtype: DTYPE_F32"),
      add("names: 'scale.step' dtype: DTYPE_I64"),
      add("names: 'frozen.step' dtype: DTYPE_I64"),
      add("names: 'gradsum.state.x' dtype: DTYPE_F32"),
      add("names: 'gradsum.state.0'"),
      add("names: 'gradsum.state.0' dtype: DTYPE_F32 shape: [-1, -1]"),
      add("names: 'gradsum.state.0' dtype: DTYPE_F32 shape: [4294967296, 4294967296]")};
  for (size_t i = 0; i < edits.size(); ++i) {
    FakeSnapshot snapshot = SnapshotAt(2);
    edits[i](snapshot.listed);
    EXPECT_THAT(Save(2, snapshot), FailsWith(StatusCode::kDataLoss, "the snapshot")) << i;
    ExpectOnlyStepOneIsLeft();
  }
}

TEST_F(SnapshotTest, TheSameStepAgainReplacesTheFolderAndKeepsTheUsersFiles) {
  const auto scale = [&] { return ValuesOf(*OpenStoredSnapshot(Latest(), {}).value())["scale"]; };
  WriteSteps({1});
  Put("step-00000001/notes.txt", "mine");
  ASSERT_THAT(Save(1, SnapshotAt(7)), IsOk());
  EXPECT_EQ(scale(), Raw<float>({test::ValueAt(7, "scale", 0, 0)}));
  WriteSteps({1});
  ExpectOnlyStepOneIsLeft();
  EXPECT_EQ(Read("step-00000001/notes.txt"), "mine");
}

TEST_F(SnapshotTest, ReplacingALinkLeavesItsTargetAlone) {
  WriteSteps({1});
  fs::rename(root_ / "step-00000001", scratch_.path() / "archive");
  fs::create_directory_symlink("../archive", root_ / "step-00000001");
  ASSERT_THAT(Save(1, SnapshotAt(1)), IsOk());
  ExpectOnlyStepOneIsLeft();
  EXPECT_EQ(Names("../archive").size(), 3);
}

TEST_F(SnapshotTest, AReplacementThatWasCutShortIsUndoneOrFinished) {
  WriteSteps({1});
  fs::rename(root_ / "step-00000001", root_ / "step-00000001.replaced");
  EXPECT_EQ(ExpectResumesFrom(1), "");
  fs::copy(root_ / "step-00000001", root_ / "step-00000001.replaced");
  ASSERT_THAT(store_.SetAsideAfter(1), IsOk());
  ExpectOnlyStepOneIsLeft();
}

TEST_F(SnapshotTest, WideAndLargeParametersStayExactAndMustBeFinite) {
  UseOwnOptimizer(R"(parameters {names: "wide" shape: 200000 dtype: DTYPE_F64}
                     parameters {names: "wave" shape: 1 dtype: DTYPE_C64}
                     parameters {names: "half" shape: 1 dtype: DTYPE_BF16})");
  std::vector<double> wide(200'000);
  for (size_t i = 0; i < wide.size(); ++i) wide[i] = 0.1 * static_cast<double>(i);
  const auto snapshot_with = [&](float imaginary) {
    FakeSnapshot snapshot;
    snapshot.AddModel(schema().parameters(0), Raw(wide));
    snapshot.AddModel(schema().parameters(1), Raw<float>({1, imaginary}));
    snapshot.AddModel(WeightsOf(schema().parameters(2)), Raw<float>({1}));
    return snapshot;
  };
  ASSERT_THAT(Save(1, snapshot_with(2)), IsOk());
  EXPECT_THAT(Save(2, snapshot_with(std::numeric_limits<float>::infinity())),
              FailsWith(StatusCode::kAborted, "\"wave\" are not finite"));
  EXPECT_TRUE(FinalValuesOf(schema().parameters(0)) == Raw(wide));
  EXPECT_EQ(FinalValuesOf(schema().parameters(1)), Raw<float>({1, 2}));
  EXPECT_EQ(FinalValuesOf(schema().parameters(2)), Raw<uint16_t>({0x3f80}));
}

TEST_F(SnapshotTest, TablesComeFromTheShardsAndGoBackToThem) {
  checkpoint_.mutable_job()->mutable_optimizer()->set_algorithm(v1::ALGORITHM_ADAGRAD);
  checkpoint_.mutable_job()->set_optimizer_is_for_tables(true);
  UseOwnOptimizer(R"(parameters {names: "w" shape: 1 dtype: DTYPE_F32}
                     tables {tensor {names: "rows" shape: [2, 1] dtype: DTYPE_F32}})");
  v1::ChunkState block;
  block.set_values(Raw<float>({1, 2, 3, 4}));
  block.add_steps(5);
  tables_ = [&](int64_t part) {
    EXPECT_EQ(part, 1);
    return block;
  };
  FakeSnapshot snapshot;
  snapshot.AddModel(schema().parameters(0), Raw<float>({6}));
  ASSERT_THAT(Save(1, snapshot), IsOk());

  EXPECT_EQ(ValuesOf(*OpenStoredSnapshot(Latest(), {}).value()), ValuesOf(snapshot));
  Values parts;
  const auto collect = [&](int64_t part, const v1::ChunkState& state) {
    parts[absl::StrCat(part)] = state.SerializeAsString();
    return absl::OkStatus();
  };
  ASSERT_THAT(CheckpointStore::ReadChunks(Latest(), on_devices_, collect), IsOk());
  EXPECT_EQ(parts, (Values{{"1", block.SerializeAsString()}}));
  EXPECT_EQ(FinalValuesOf(schema().tables(0).tensor()), Raw<float>({1, 2}));
}

}  // namespace
}  // namespace gradsum
