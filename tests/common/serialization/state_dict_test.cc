#include "common/serialization/state_dict.h"

#include <fstream>

#include <ATen/ops/full.h>

#include "common/serialization/torch_writer.h"
#include "tests/common/serialization/weight_bytes.h"
#include "tests/support/scratch_dir.h"

namespace gradsum::test {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;

auto Fits() { return FieldsAre(IsEmpty(), IsEmpty(), IsEmpty(), IsEmpty(), IsEmpty()); }

at::Tensor Pair(double value, c10::ScalarType type = at::kFloat) {
  return at::full({2}, value, type);
}

double ValueOf(const StateDict& model, size_t i) { return model.at(i).second[1].item<double>(); }

class WeightFile : public testing::Test {
 protected:
  std::filesystem::path Save(const StateDict& tensors) const {
    std::filesystem::path path = folder_.path() / "weights";
    std::ofstream out(path, std::ios::binary);
    WriteTorchFile(tensors, "", out);
    return path;
  }

  auto Reading(const std::string& bytes) const {
    return [path = folder_.Write("other.pt", bytes)] { ReadStateDict(path); };
  }

  ScratchDir folder_;
};

TEST_F(WeightFile, IsToldByItsContentsNotItsName) {
  const std::string bytes = SafetensorsBytes(
      R"({"w":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}})", "\x01\x01\xfe\xff");
  EXPECT_EQ(ValueOf(ReadStateDict(folder_.Write("w.pt", bytes)), 0), -2);
}

TEST_F(WeightFile, ThatHoldsSomethingElseIsCalledWhatItIs) {
  EXPECT_THAT(Reading("version https://git-lfs.github.com/spec/v1\n"), Refuses("git lfs pull"));
  EXPECT_THAT(Reading("<!DOCTYPE html>"), Refuses("web page"));
  EXPECT_THAT(Reading(""), Refuses("other.pt: it is empty"));
  EXPECT_THAT(Reading("just some words"), Refuses("neither"));
  EXPECT_THAT([&] { ReadStateDict(folder_.path()); }, Refuses("folder"));
  EXPECT_THAT([&] { ReadStateDict(folder_.path() / "absent"); }, Refuses("No such file"));
}

TEST_F(WeightFile, ThatIsCutShortIsRefused) {
  const std::string bytes = ReadFile(Save({{"w", Pair(1)}}));
  for (size_t size = 1; size < bytes.size(); size += 37) {
    EXPECT_THAT(Reading(bytes.substr(0, size)), Refuses("truncated")) << size;
  }
}

TEST_F(WeightFile, LoadsIntoParametersOfAnotherDtype) {
  StateDict model = {{"w", Pair(0).requires_grad_()}};
  EXPECT_THAT(LoadWeights(Save({{"w", Pair(1.5, at::kHalf)}}), {}, model), Fits());
  EXPECT_EQ(ValueOf(model, 0), 1.5);
  EXPECT_TRUE(model[0].second.is_leaf());
}

TEST_F(WeightFile, LoadsWhateverWrappersEitherSideHas) {
  const auto prefixes = {"", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."};
  for (const std::string in_file : prefixes) {
    for (const std::string in_model : prefixes) {
      StateDict model = {{in_model + "w", Pair(0)}};
      LoadWeights(Save({{in_file + "w", Pair(3)}}), {}, model);
      EXPECT_EQ(ValueOf(model, 0), 3) << in_file << " into " << in_model;
    }
  }
}

TEST_F(WeightFile, KeepsAChildCalledModuleApartFromThePrefix) {
  StateDict model = {{"w", Pair(0)}, {"module.w", Pair(0)}};
  LoadWeights(Save({{"module.w", Pair(1)}, {"module.module.w", Pair(2)}}), {}, model);
  EXPECT_EQ(ValueOf(model, 0), 1);
  EXPECT_EQ(ValueOf(model, 1), 2);
}

TEST_F(WeightFile, NeedsOneNameOfATiedTensorAndNoBatchCounter) {
  const at::Tensor tied = Pair(0);
  StateDict model = {{"head", tied}, {"embed", tied}, {"bn.num_batches_tracked", Pair(0)}};
  EXPECT_THAT(LoadWeights(Save({{"embed", Pair(4)}}), {}, model), Fits());
  EXPECT_EQ(ValueOf(model, 0), 4);
}

TEST_F(WeightFile, ReportsWhatDoesNotFitUnlessItIsSkipped) {
  StateDict model;
  for (const char* name : {"a", "b", "c", "d"}) model.emplace_back(name, Pair(0));
  const std::filesystem::path path =
      Save({{"a", Pair(1)}, {"b", Pair(1)}, {"c", at::full({1}, 1.0)}, {"z", Pair(1)}});
  v1::InitOptions options;
  for (const char* glob : {"[b-d]", "z", "typo"}) options.add_skip(glob);
  EXPECT_THAT(LoadWeights(path, options, model),
              FieldsAre(IsEmpty(), IsEmpty(), IsEmpty(), ElementsAre("typo"), IsEmpty()));
  EXPECT_EQ(ValueOf(model, 0), 1);
  EXPECT_EQ(ValueOf(model, 1), 0);
  EXPECT_THAT(
      LoadWeights(path, {}, model),
      FieldsAre(ElementsAre("d"),
                ElementsAre(testing::Pair("c", "c is [1] in the file and [2] in the model")),
                ElementsAre("z"), IsEmpty(), IsEmpty()));
}

TEST_F(WeightFile, WithNoMatchingKeyIsAnError) {
  StateDict model = {{"w", Pair(0)}};
  const std::filesystem::path path = Save({{"net.v", Pair(1)}});
  EXPECT_THAT([&] { LoadWeights(path, {}, model); },
              Refuses("The file has net.v; the model has w"));
}

TEST_F(WeightFile, OffersThePrefixesUnderWhichTheMostTensorsFit) {
  StateDict model = {{"a", Pair(0)}, {"b", Pair(0)}};
  const auto offered = [&](const std::vector<std::string>& names, const std::string& prefix = "") {
    StateDict file;
    for (const std::string& name : names) file.emplace_back(name, Pair(1));
    v1::InitOptions options;
    options.set_prefix(prefix);
    return LoadWeights(Save(file), options, model).better_prefixes;
  };
  EXPECT_THAT(offered({"a", "head.a", "net.body.a", "net.body.b"}), ElementsAre("net.body."));
  EXPECT_THAT(offered({"ema.a", "ema.b", "net.a", "net.b"}), ElementsAre("ema.", "net."));
  EXPECT_THAT(offered({"net._orig_mod.a", "net._orig_mod.b"}), ElementsAre("net._orig_mod."));
  EXPECT_THAT(offered({"net.a", "net.b"}, "net"), ElementsAre("net."));
  EXPECT_THAT(offered({"a", "b"}, "net."), ElementsAre(""));
  EXPECT_THAT(offered({"ema.a", "ema.b", "net.a"}, "net."), IsEmpty());
}

TEST_F(WeightFile, LoadsIntoTheOneSubmoduleThatItFits) {
  const std::filesystem::path path = Save({{"w", Pair(1)}, {"LayerNorm.gamma", Pair(2)}});
  StateDict model = {{"bert.w", Pair(0)}, {"bert.LayerNorm.weight", Pair(0)}, {"head.w", Pair(0)}};
  EXPECT_THAT(LoadWeights(path, {}, model).missing, ElementsAre("head.w"));
  EXPECT_EQ(ValueOf(model, 0), 1);
  EXPECT_EQ(ValueOf(model, 1), 2);
  StateDict twins = {{"student.w", Pair(0)}, {"teacher.w", Pair(0)}};
  EXPECT_THAT([&] { LoadWeights(path, {}, twins); }, Refuses("no key"));
}

TEST_F(WeightFile, OfAnAdapterMissesOnlyTheAdaptersTensors) {
  const std::filesystem::path path = folder_.path() / "adapter_model.bin";
  rename(Save({{"q.lora_A.weight", Pair(1)}}), path);
  StateDict model = {{"q.lora_A.default.weight", Pair(0)},
                     {"q.lora_B.default.weight", Pair(0)},
                     {"q.base_layer.weight", Pair(0)}};
  EXPECT_THAT(LoadWeights(path, {}, model).missing, ElementsAre("q.lora_B.default.weight"));
  EXPECT_EQ(ValueOf(model, 0), 1);
}

TEST_F(WeightFile, WhoseHeaderNestsDeeplyIsRefusedButBracketsInANameAreText) {
  EXPECT_THAT(Reading(SafetensorsBytes(R"({"a":)" + std::string(1000, '['), "")),
              Refuses("nests too deep"));
  const std::string bytes = SafetensorsBytes(
      R"({"\"[[[[[[[[[[":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})", "\x01\x02");
  EXPECT_EQ(ValueOf(ReadStateDict(folder_.Write("w", bytes)), 0), 2);
}

}  // namespace
}  // namespace gradsum::test
