#include "common/base/usable_cpus.h"

#include <gtest/gtest.h>

#include "tests/support/scratch_dir.h"

namespace gradsum {
namespace {

TEST(CgroupCpuQuota, IsTheTightestOnTheWayToTheRoot) {
  const test::ScratchDir root;
  root.Write("proc/self/cgroup", "0::/pod/container\n");
  root.Write("sys/fs/cgroup/pod/cpu.max", "200000 100000\n");
  root.Write("sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
  EXPECT_EQ(CgroupCpuQuota(root.path()), 2);
}

TEST(CgroupCpuQuota, ReadsVersionOneInAContainerAndRoundsUp) {
  const test::ScratchDir root;
  root.Write("proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/docker/abc\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "250000\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(CgroupCpuQuota(root.path()), 3);
}

TEST(CgroupCpuQuota, IsAbsentWithoutALimit) {
  const test::ScratchDir root;
  root.Write("proc/self/cgroup", "4:cpu:/\n0::/\n");
  root.Write("sys/fs/cgroup/cpu.max", "max 100000\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(CgroupCpuQuota(root.path()), std::nullopt);
}

}  // namespace
}  // namespace gradsum
