#include "common/tensor/compute_threads.h"

#include <future>

#include <ATen/Parallel.h>
#include <gtest/gtest.h>

namespace gradsum {
namespace {

TEST(ComputeThreads, AnExemptThreadLeavesTheOthersTheirTeams) {
  UseComputeThreads(2);
  const auto exempt = [] {
    KeepOperationsOnThisThread();
    return at::get_num_threads();
  };
  EXPECT_EQ(std::async(std::launch::async, exempt).get(), 1);
  EXPECT_EQ(std::async(std::launch::async, at::get_num_threads).get(), 2);
  EXPECT_EQ(at::get_num_threads(), 2);
}

}  // namespace
}  // namespace gradsum
