#include "common/serialization/model_folder.h"

#include <absl/strings/str_cat.h>

#include "common/serialization/state_dict.h"
#include "tests/common/serialization/weight_bytes.h"
#include "tests/support/scratch_dir.h"

namespace gradsum::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::Pair;

constexpr char kIndex[] = "model.safetensors.index.json";
constexpr char kFirst[] = "model-00001-of-00002.safetensors";
constexpr char kSecond[] = "model-00002-of-00002.safetensors";

class ModelFolder : public testing::Test {
 protected:
  ModelFolder() {
    Save(kFirst, "a", 1);
    Save(kSecond, "b", 2);
    SaveIndex({{"a", kFirst}, {"b", kSecond}});
  }

  fs::path Save(const std::string& file, const std::string& name, char value) const {
    const std::string header =
        absl::StrCat("{\"", name, R"(":{"dtype":"U8","shape":[],"data_offsets":[0,1]}})");
    return dir_.Write("m/" + file, SafetensorsBytes(header, {value}));
  }

  void SaveIndex(const std::map<std::string, std::string>& files) const {
    std::string json = "{\n  \"weight_map\": {";
    for (const auto& [name, file] : files) absl::StrAppend(&json, "\"", name, "\":\"", file, "\",");
    json.back() = '}';
    dir_.Write(fs::path("m") / kIndex, json + "}");
  }

  static std::map<std::string, int> Read(const fs::path& path) {
    std::map<std::string, int> values;
    for (const auto& [name, tensor] : ReadStateDict(path)) values[name] = tensor.item<int>();
    return values;
  }

  static auto Reading(const fs::path& path) {
    return [path] { ReadStateDict(path); };
  }

  ScratchDir dir_;
  fs::path folder_ = dir_.path() / "m";
};

TEST_F(ModelFolder, OrItsIndexGivesEveryShard) {
  EXPECT_THAT(Read(folder_), ElementsAre(Pair("a", 1), Pair("b", 2)));
  EXPECT_EQ(Read(folder_ / kIndex), Read(folder_));
}

TEST_F(ModelFolder, InTheHubsCacheIsReadThroughItsLinks) {
  const fs::path cache = dir_.Write("models--a--b/refs/main", "c0ffee").parent_path().parent_path();
  const fs::path snapshot = cache / "snapshots/c0ffee";
  create_directories(snapshot);
  create_directories(cache / "blobs");
  for (int blob = 0; const char* file : {kIndex, kFirst, kSecond}) {
    fs::copy(folder_ / file, cache / "blobs" / std::to_string(++blob));
    fs::create_symlink("../../blobs/" + std::to_string(blob), snapshot / file);
  }
  for (const fs::path& path : {cache, snapshot, snapshot / kIndex}) {
    EXPECT_EQ(Read(path), Read(folder_));
    EXPECT_EQ(WeightsChecksum(path), WeightsChecksum(folder_));
  }
  remove(cache / "blobs/3");
  EXPECT_THAT(Reading(snapshot), Refuses("link to ../../blobs/3, which is missing"));
}

TEST_F(ModelFolder, IsNamedWhenOneShardIsGivenAlone) {
  EXPECT_THAT(Reading(folder_ / kSecond), Refuses("Name the folder, " + folder_.string()));
  fs::rename(folder_ / kIndex, folder_ / "model.safetensors.index.fp16.json");
  EXPECT_THAT(Reading(folder_ / kSecond), Refuses("index.fp16.json"));
  EXPECT_THAT(Reading(folder_), Refuses("index.fp16.json"));
  remove(folder_ / "model.safetensors.index.fp16.json");
  EXPECT_THAT(Reading(folder_ / kSecond), Refuses("only one shard"));
  EXPECT_THAT(Reading(folder_), Refuses("but not their .index.json"));
  EXPECT_THAT(Read(Save("model-00001-of-00001.safetensors", "a", 3)), ElementsAre(Pair("a", 3)));
}

TEST_F(ModelFolder, MayHaveShardsOfAnyName) {
  Save("model.safetensors", "a", 3);
  Save("extra.safetensors", "b", 4);
  EXPECT_THAT(Read(folder_), ElementsAre(Pair("a", 3))) << "as from_pretrained chooses";
  SaveIndex({{"a", "model.safetensors"}, {"b", "extra.safetensors"}});
  EXPECT_THAT(Read(folder_), ElementsAre(Pair("a", 3), Pair("b", 4)));
  EXPECT_THAT(Reading(folder_ / "extra.safetensors"), Refuses("only one shard"));
}

TEST_F(ModelFolder, WithAShardMissingOrCutShortNamesThatShard) {
  resize_file(folder_ / kSecond, 20);
  EXPECT_THAT(Reading(folder_), Refuses(absl::StrCat(kSecond, ": it is truncated")));
  remove(folder_ / kSecond);
  EXPECT_THAT(Reading(folder_), Refuses(absl::StrCat(kSecond, ": No such file")));
}

TEST_F(ModelFolder, WithAnIndexThatLiesIsRefused) {
  SaveIndex({{"a", kFirst}, {"b", kSecond}, {"c", kSecond}});
  EXPECT_THAT(Reading(folder_),
              Refuses(absl::StrCat(kSecond, ": it lacks the index's tensor \"c")));
  SaveIndex({{"b", kFirst}, {"a", kSecond}});
  EXPECT_THAT(Reading(folder_), Refuses(absl::StrCat(kFirst, ": the index doesn't list")));
  SaveIndex({{"a", kFirst}});
  EXPECT_THAT(Reading(folder_), Refuses("only 1 of the 2 shards"));
  SaveIndex({{"a", "../elsewhere"}});
  EXPECT_THAT(Reading(folder_), Refuses("no file of this folder"));
  resize_file(folder_ / kIndex, 20);
  EXPECT_THAT(Reading(folder_), Refuses(absl::StrCat(kIndex, ": its JSON is truncated")));
  EXPECT_THAT(Reading(dir_.Write("config.json", "{\"a\": 1}")), Refuses("Name the model's folder"));
}

TEST_F(ModelFolder, IsRefusedIfItCouldMeanOtherWeights) {
  const fs::path adapter = Save("adapter_model.safetensors", "a", 5);
  EXPECT_THAT(Reading(folder_), Refuses("both model.safetensors.index.json and adapter_model"));
  EXPECT_THAT(Read(adapter), ElementsAre(Pair("a", 5)));
  EXPECT_THAT(Reading(folder_ / kFirst), Refuses("Name the index"));
  EXPECT_THAT(Reading(dir_.Write("n/best.pt", "").parent_path()), Refuses("its files: best.pt"));
  dir_.Write("m/job.yaml", "");
  dir_.Write("m/metrics.jsonl", "");
  EXPECT_THAT(Reading(folder_), Refuses("a run's folder"));
}

TEST_F(ModelFolder, HasAChecksumThatCoversEveryShard) {
  std::set<std::string> checksums = {"", WeightsChecksum(folder_)};
  Save(kFirst, "a", 7);
  checksums.insert(WeightsChecksum(folder_));
  Save(kSecond, "b", 7);
  checksums.insert(WeightsChecksum(folder_));
  checksums.insert(WeightsChecksum(folder_ / kFirst));
  EXPECT_EQ(checksums.size(), 5);
  remove(folder_ / kSecond);
  EXPECT_EQ(WeightsChecksum(folder_), "");
}

}  // namespace
}  // namespace gradsum::test
