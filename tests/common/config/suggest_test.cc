#include "common/config/suggest.h"

#include <gtest/gtest.h>

namespace gradsum {
namespace {

TEST(SuggestTest, NamesTheNearestChoice) {
  const std::vector<std::string> choices = {"adam", "adamw", "seed", "epochs", "warmup_steps"};
  EXPECT_EQ(Suggest("AdamW", choices), "did you mean \"adamw\"?");
  EXPECT_EQ(Suggest("sede", choices), "did you mean \"seed\"?");
  EXPECT_EQ(Suggest("num_epochs", choices), "did you mean \"epochs\"?");
  EXPECT_EQ(Suggest("warmup", choices), "did you mean \"warmup_steps\"?");
}

TEST(SuggestTest, ListsTheChoicesWhenNoneIsNear) {
  EXPECT_EQ(Suggest("vit", {"mlp", "cnn"}), "expected one of: mlp, cnn");
  EXPECT_EQ(Suggest("", {"mlp", "cnn"}), "expected one of: mlp, cnn");
  EXPECT_EQ(Suggest("width", {}), "none is expected");
}

}  // namespace
}  // namespace gradsum
