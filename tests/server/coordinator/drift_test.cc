#include "server/coordinator/drift.h"

#include <gmock/gmock.h>

#include "tests/support/protos.h"

namespace gradsum::test {
namespace {

using testing::HasSubstr;

// `buffer` is both the sum and the norm of the model's second tensor.
v1::Fingerprint Device(const char* name, const char* kind, const char* buffer) {
  return Proto<v1::Fingerprint>("device: '", name, "' kind: '", kind, "' sums: [-3, ", buffer,
                                "] norms: [5, ", buffer, "]");
}

absl::StatusOr<Drift> Measure(const std::vector<v1::Fingerprint>& devices) {
  return MeasureDrift(devices, Proto<v1::Schema>("parameters {names: 'w'} untrained {names: 'b'}"));
}

TEST(DriftTest, EqualDevicesHaveNone) {
  for (const char* value : {"2", "nan", "inf"}) {
    const Drift like = Measure({Device("a", "cpu", value), Device("b", "cpu", value)}).value();
    EXPECT_FALSE(like.has_unlike_devices || like.has_drifted);
    const Drift unlike = Measure({Device("a", "cpu", value), Device("b", "gpu", value)}).value();
    EXPECT_TRUE(unlike.has_unlike_devices && !unlike.has_drifted);
  }
}

TEST(DriftTest, LikeDevicesMayNotDifferAtAll) {
  const absl::Status status =
      Measure({Device("a", "cpu", "2"), Device("b", "gpu", "2"), Device("c", "gpu", "2.000000001")})
          .status();
  EXPECT_TRUE(absl::IsInvalidArgument(status));
  EXPECT_THAT(status.ToString(), HasSubstr("\"b\" differs between b and c"));
}

TEST(DriftTest, UnlikeDevicesMayDifferByRounding) {
  EXPECT_TRUE(Measure({Device("a", "cpu", "2"), Device("b", "gpu", "2.001")}).value().has_drifted);
  EXPECT_TRUE(Measure({Device("a", "cpu", "0"), Device("b", "gpu", "1e-9")}).value().has_drifted);
}

TEST(DriftTest, UnlikeDevicesMayNotDifferByMore) {
  for (const char* value : {"3", "nan", "inf"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(
        Measure({Device("a", "cpu", "2"), Device("b", "gpu", value)}).status()))
        << value;
  }
}

TEST(DriftTest, RefusesAFingerprintOfAnotherModel) {
  EXPECT_TRUE(absl::IsOutOfRange(
      Measure({Device("a", "cpu", "2"), Proto<v1::Fingerprint>("sums: 1 norms: 1")}).status()));
}

}  // namespace
}  // namespace gradsum::test
