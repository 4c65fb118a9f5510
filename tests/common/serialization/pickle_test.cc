#include "common/serialization/pickle.h"

#include <limits>

#include "common/serialization/pickled_tensors.h"
#include "tests/common/serialization/weight_bytes.h"

namespace gradsum::test {
namespace {

using namespace std::string_literals;  // NOLINT(google-build-using-namespace)

// Opcodes in octal: \200 is PROTO, \205 TUPLE1, \212 LONG1 and \214 SHORT_BINUNICODE.
std::string OneTensor() {
  return "\200\2}q\0\214\1wctorch._utils\n_rebuild_tensor_v2\n"
         "((\214\7storagectorch\nHalfStorage\n\214\0017\214\6cuda:1K\14tQ"
         "K\2(K\3K\2t(K\1K\3t\211}tRs."s;
}

TEST(Pickle, ReadsIntegersOfEveryWidthAndSign) {
  const std::string bytes = "(K\377M\1\1J\376\377\377\377\212\5\0\0\0\0\1\212\1\200t."s;
  const Pickle pickle(bytes);
  std::vector<int64_t> integers;
  for (const PickleValue* item : pickle.root().items) integers.push_back(item->integer);
  EXPECT_THAT(integers, testing::ElementsAre(255, 257, -2, 4294967296, -128));
}

TEST(Pickle, DescribesACallWithoutMakingIt) {
  const Pickle pickle("cbuiltins\nexit\nK\3\205R.");
  EXPECT_EQ(pickle.root().text, "builtins.exit");
  EXPECT_EQ(pickle.root().arguments->items.at(0)->integer, 3);
}

TEST(PickledTensors, AreFoundWithTheirPlaceInAStorage) {
  const std::string bytes = OneTensor();
  const PickledTensor tensor = FindPickledTensors(Pickle(bytes).root()).at(0);
  EXPECT_EQ(tensor.name, "w");
  EXPECT_EQ(tensor.storage_class, "HalfStorage");
  EXPECT_EQ(tensor.storage_key, "7");
  EXPECT_EQ(tensor.offset, 2);
  EXPECT_THAT(tensor.shape, testing::ElementsAre(3, 2));
  EXPECT_THAT(tensor.strides, testing::ElementsAre(1, 3));
}

TEST(PickledTensors, AreReadOrRefusedWhicheverByteIsChanged) {
  for (size_t position = 0; position < OneTensor().size(); ++position) {
    EXPECT_THROW(Pickle(OneTensor().substr(0, position)), InputError);
    for (int byte = 0; byte < 256; ++byte) {
      std::string bytes = OneTensor();
      bytes[position] = static_cast<char>(byte);
      try {
        FindPickledTensors(Pickle(bytes).root());
      } catch (const InputError& error) {
        ASSERT_STRNE(error.what(), "");
      }
    }
  }
}

TEST(PickledTensors, InSeveralDictsAreChosenByAKeyThatTheErrorLists) {
  const std::string dict = OneTensor().substr(2, OneTensor().size() - 3);
  const std::string bytes = "}\214\5model}(\214\1G" + dict + "\214\1D" + dict + "us.";
  const Pickle pickle(bytes);
  EXPECT_THAT([&] { FindPickledTensors(pickle.root()); }, Refuses("(model.G, model.D)"));
  EXPECT_EQ(FindPickledTensors(pickle.root(), "model.D").at(0).name, "w");
  EXPECT_THAT([&] { FindPickledTensors(pickle.root(), "model.X.Y"); }, Refuses("has no key"));
}

TEST(PickledTensors, AreNotSoughtForeverInADictThatHoldsItself) {
  const std::string bytes = "}q\0\214\5modelh\0s."s;
  EXPECT_THAT([&] { FindPickledTensors(Pickle(bytes).root()); }, Refuses("no dict of tensors"));
}

TEST(PickledTensors, FitOnlyIfTheirLastElementIsInTheStorage) {
  const PickledTensor view = {.offset = 2, .shape = {3, 2}, .strides = {1, 3}};
  EXPECT_TRUE(FitsInStorage(view, 8));
  EXPECT_FALSE(FitsInStorage(view, 7));
  EXPECT_FALSE(FitsInStorage({}, 0));
  EXPECT_TRUE(FitsInStorage({.shape = {4, 0}, .strides = {1, 1}}, 0));
  EXPECT_FALSE(FitsInStorage({.shape = {3}, .strides = {std::numeric_limits<int64_t>::max()}}, 8));
}

}  // namespace
}  // namespace gradsum::test
