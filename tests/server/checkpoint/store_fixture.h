#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "server/checkpoint/checkpoint_store.h"
#include "tests/support/protos.h"
#include "tests/support/scratch_dir.h"
#include "tests/support/status_matchers.h"

namespace gradsum::test {

// With a tie, a half-precision parameter, an empty one and a scalar.
inline v1::Schema SmallSchema() {
  return Proto<v1::Schema>(R"(
      parameters {names: ["embed", "head"] shape: [5, 3] dtype: DTYPE_F32}
      parameters {names: "none" shape: [0, 4] dtype: DTYPE_F32}
      parameters {names: "half" shape: 7 dtype: DTYPE_BF16}
      parameters {names: "scale" dtype: DTYPE_F32}
      untrained {names: "count" dtype: DTYPE_I64}
      untrained {names: "unused" shape: 0 dtype: DTYPE_F32}
      untrained {names: ["frozen", "also_frozen"] shape: 3 dtype: DTYPE_F16})");
}

// Different for each of its arguments, and too fine for half precision. Row 0 is the weights.
inline float ValueAt(int64_t step, const std::string& name, int row, int64_t element) {
  return static_cast<float>(
             1 + (std::hash<std::string>()(absl::StrCat(step, "/", name, "/", row, "/", element)) %
                  1'000'003)) /
         1024;
}

inline int64_t UpdatesOf(int64_t step, const std::string& name) { return step * 1000 + name[0]; }

inline void Append(float value, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// What the shards hold after `step`, worked out element by element and without Layout.
inline std::vector<v1::ChunkState> ChunksAt(int64_t step, const ShardedState& sharded) {
  std::vector<std::pair<std::string, int64_t>> flat;
  for (const v1::TensorSpec& spec : sharded.partition.schema().parameters()) {
    int64_t count = 1;
    for (const int64_t extent : spec.shape()) count *= extent;
    for (int64_t i = 0; i < count; ++i) flat.emplace_back(spec.names(0), i);
  }
  std::vector<v1::ChunkState> chunks;
  for (size_t begin = 0, end = 0; begin < flat.size(); begin = end) {
    end = std::min<size_t>(begin + sharded.partition.chunk_size(), flat.size());
    v1::ChunkState& chunk = chunks.emplace_back();
    for (int row = 0; row <= std::ssize(sharded.array_names); ++row) {
      for (size_t i = begin; i < end; ++i) {
        const auto& [name, element] = flat[i];
        Append(ValueAt(step, name, row, element), *chunk.mutable_values());
        if (row == 0 && (i == begin || element == 0)) chunk.add_steps(UpdatesOf(step, name));
      }
    }
  }
  return chunks;
}

class StoreFixture : public testing::Test {
 protected:
  StoreFixture() { *checkpoint_.mutable_model()->mutable_schema() = SmallSchema(); }

  static ShardedState Sharded(int shards = 2, int64_t chunk_size = 4,
                              const std::vector<int>& order = {0, 1, 2, 3}) {
    ShardedState sharded{.array_names = {"exp_avg", "exp_avg_sq"}};
    const v1::Schema schema = SmallSchema();
    v1::Schema& reordered = *sharded.partition.mutable_schema() = schema;
    reordered.clear_parameters();
    for (const int i : order) *reordered.add_parameters() = schema.parameters(i);
    sharded.partition.set_shards(shards);
    sharded.partition.set_chunk_size(chunk_size);
    return sharded;
  }

  static UntrainedBytes Untrained() {
    return {std::make_shared<std::string>("01234567"), std::make_shared<std::string>(),
            std::make_shared<std::string>("aabbcc")};
  }

  absl::StatusOr<std::filesystem::path> Write(int64_t step, const ShardedState& sharded,
                                              const CheckpointStore::ChunkSource& source) {
    checkpoint_.mutable_position()->set_steps(step);
    return store_.Write(checkpoint_, Untrained(), sharded, source, {.keep = keep_});
  }

  absl::StatusOr<std::filesystem::path> Write(int64_t step,
                                              const ShardedState& sharded = Sharded()) {
    const std::vector<v1::ChunkState> chunks = ChunksAt(step, sharded);
    int64_t next = 0;
    return Write(step, sharded, [&](int64_t chunk) {
      EXPECT_EQ(chunk, next++);
      return chunks.at(chunk);
    });
  }

  void WriteSteps(std::initializer_list<int64_t> steps) {
    for (const int64_t step : steps) EXPECT_THAT(Write(step), IsOk());
  }

  void SetKeep(int keep) { keep_ = keep; }
  void SetBest(int64_t step) { checkpoint_.mutable_position()->mutable_best()->set_step(step); }

  // Checks that a run would go on from `step` with every value right. Returns what was logged.
  std::string ExpectResumesFrom(int64_t step, const ShardedState& sharded = Sharded()) {
    testing::internal::CaptureStderr();
    const auto latest = store_.FindLatest();
    std::string log = testing::internal::GetCapturedStderr();
    const StoredCheckpoint stored = latest.value().value_or(StoredCheckpoint());
    EXPECT_EQ(stored.checkpoint.position().steps(), step);
    std::vector<std::string> expected;
    for (const auto& chunk : ChunksAt(step, sharded)) expected.push_back(chunk.SerializeAsString());
    std::vector<std::string> found;
    const auto collect = [&](int64_t chunk, const v1::ChunkState& state) {
      EXPECT_EQ(chunk, found.size());
      found.push_back(state.SerializeAsString());
      return absl::OkStatus();
    };
    EXPECT_THAT(CheckpointStore::ReadChunks(stored, sharded, collect), IsOk());
    EXPECT_EQ(found, expected);
    return log;
  }

  std::vector<std::string> Names(const std::filesystem::path& below = {}) const {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(root_ / below)) {
      names.push_back(entry.path().filename());
    }
    std::ranges::sort(names);
    return names;
  }

  std::string Read(const std::string& name) const { return ReadFile(root_ / name); }
  void Put(const std::string& name, const std::string& bytes) const {
    // ext4 flushes a file that is overwritten, which is slow.
    std::filesystem::remove(root_ / name);
    scratch_.Write(root_ / name, bytes);
  }

  ScratchDir scratch_;
  std::filesystem::path root_ = scratch_.path() / "checkpoints";
  CheckpointStore store_{root_};
  v1::Checkpoint checkpoint_;
  int keep_ = 3;
};

}  // namespace gradsum::test
