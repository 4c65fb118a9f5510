#include "common/config/parameter_groups.h"

#include <gmock/gmock.h>

namespace gradsum {
namespace {

// Each group's lr is its position from 1, and the default is 0.
v1::Optimizer WithGroups(const std::vector<std::string>& globs) {
  v1::Optimizer optimizer;
  for (const std::string& glob : globs) {
    v1::ParameterGroup& group = *optimizer.add_groups();
    group.set_match(glob);
    group.mutable_settings()->set_lr(optimizer.groups_size());
  }
  return optimizer;
}

v1::TensorSpec Named(const std::vector<std::string>& names) {
  v1::TensorSpec spec;
  for (const std::string& name : names) spec.add_names(name);
  return spec;
}

TEST(ParameterGroupsTest, FirstGlobToMatchTheWholeNameWins) {
  const v1::Optimizer optimizer = WithGroups({"*.bias", "layer[12].*", "fc"});
  EXPECT_EQ(RuleFor(optimizer, Named({"layer1.conv.bias"})).settings->lr(), 1);
  EXPECT_EQ(RuleFor(optimizer, Named({"layer2.conv.weight"})).settings->lr(), 2);
  EXPECT_EQ(RuleFor(optimizer, Named({"layer3.conv.weight"})).settings->lr(), 0);
  EXPECT_EQ(RuleFor(optimizer, Named({"fc.weight"})).settings->lr(), 0);
}

TEST(ParameterGroupsTest, TiedParameterTakesTheFirstGroupOfAnyName) {
  const v1::Optimizer optimizer = WithGroups({"head.*", "embed.*"});
  EXPECT_EQ(RuleFor(optimizer, Named({"embed.weight", "head.weight"})).settings->lr(), 1);
}

TEST(ParameterGroupsTest, ShadowedAndUnmatchedGroupsAreUnused) {
  v1::Schema schema;
  *schema.add_parameters() = Named({"fc.bias"});
  *schema.add_parameters() = Named({"fc.weight"});
  *schema.add_untrained() = Named({"frozen.weight"});
  EXPECT_THAT(UnusedGroups(WithGroups({"*.bias", "fc.bias", "frozen.*", "head.*"}), schema),
              testing::ElementsAre("fc.bias", "head.*"));
}

}  // namespace
}  // namespace gradsum
