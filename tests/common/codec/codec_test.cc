#include "common/codec/codec.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>

namespace gradsum {
namespace {

using testing::ElementsAre;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

at::Tensor Floats(const std::vector<float>& values) { return at::tensor(values); }
at::Tensor Zeros(int64_t count) { return at::zeros({count}); }
at::Tensor Room(Format format, int64_t count) {
  return at::empty({EncodedBytes(format, count)}, at::kByte).fill_(0x55);
}

template <typename T>
std::vector<T> ReadAs(const at::Tensor& tensor) {
  std::vector<T> values(tensor.nbytes() / sizeof(T));
  std::memcpy(values.data(), tensor.const_data_ptr(), tensor.nbytes());
  return values;
}

// Each block has a size of its own, from below the normal numbers to near the largest.
at::Tensor Draw(std::mt19937& random, int64_t count) {
  std::vector<float> values(count);
  int exponent = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (i % kInt8Block == 0) exponent = std::uniform_int_distribution(-140, 120)(random);
    values[i] = std::ldexp(std::normal_distribution<float>()(random), exponent);
  }
  return Floats(values);
}

// Every instruction set that this processor has, and the operators that a GPU runs.
class CodecTest : public testing::TestWithParam<std::string> {
 public:
  static std::vector<std::string> Names() {
    std::vector<std::string> names = {"operators"};
    for (const auto& codec : MakeVectorCodecs()) names.emplace_back(codec->name());
    return names;
  }

 protected:
  void SetUp() override {
    for (auto& codec : MakeVectorCodecs()) {
      if (codec->name() == GetParam()) codec_ = std::move(codec);
    }
  }

  at::Tensor Decoded(Format format, const at::Tensor& encoded, int64_t count) const {
    at::Tensor values = Zeros(count).fill_(NAN);
    codec_->Decode(format, encoded, /*add=*/false, values);
    return values;
  }

  std::unique_ptr<Codec> codec_ = MakeOperatorCodec();
};

TEST_P(CodecTest, Bfloat16RoundsToNearestEvenAndKeepsWhatIsNotFinite) {
  const at::Tensor encoded = Room(Format::kBfloat16, 6);
  codec_->EncodeBfloat16(
      Floats({0x1.01p0, 0x1.03p0, 0x1.0101p0, -kInfinity, 0x1.fffp127, std::bit_cast<float>(~0U)}),
      encoded);
  EXPECT_THAT(ReadAs<float>(Decoded(Format::kBfloat16, encoded, 6)),
              ElementsAre(1, 0x1.04p0, 0x1.02p0, -kInfinity, kInfinity, testing::IsNan()));
}

TEST_P(CodecTest, Int8IsAScaleThenBytesThenZeros) {
  const at::Tensor encoded = Room(Format::kInt8, 4);
  const at::Tensor residual = Zeros(4);
  codec_->EncodeGradient(Floats({-254, 3, 5, 0.5}), Floats({0, 0, 0, 0.25}), residual, encoded);

  std::vector<int8_t> expected(kInt8BlockBytes);
  std::ranges::copy(std::vector<int8_t>{0x00, 0x40, -127, 2, 2, 0}, expected.begin());
  EXPECT_EQ(ReadAs<int8_t>(encoded), expected);
  EXPECT_THAT(ReadAs<float>(residual), ElementsAre(0, -1, 1, 0.75));
  const at::Tensor sum = Floats({1, 1, 1, 1});
  codec_->Decode(Format::kInt8, encoded, /*add=*/true, sum);
  EXPECT_THAT(ReadAs<float>(sum), ElementsAre(-253, 5, 5, 1));
}

TEST_P(CodecTest, AValueThatIsNotFiniteSpoilsOnlyItsOwnBlock) {
  for (const float bad : {kInfinity, -kInfinity, NAN, std::bit_cast<float>(~0U)}) {
    std::vector<float> values(2 * kInt8Block, 0);
    values[5] = bad;
    const at::Tensor encoded = Room(Format::kInt8, 256);
    codec_->EncodeGradient(Floats(values), Zeros(256), Zeros(256), encoded);
    const std::vector<float> decoded = ReadAs<float>(Decoded(Format::kInt8, encoded, 256));
    EXPECT_FALSE(std::isfinite(decoded[5])) << bad;
    EXPECT_THAT(std::vector(decoded.begin() + kInt8Block, decoded.end()), testing::Each(0));
  }
}

TEST_P(CodecTest, AWeightThatStaysInfiniteIsNoChange) {
  const at::Tensor next = Zeros(2);
  codec_->EncodeChange(Floats({-kInfinity, 3}), Floats({-kInfinity, 1}), next,
                       Room(Format::kInt8, 2));
  EXPECT_THAT(ReadAs<float>(next), ElementsAre(-kInfinity, testing::FloatNear(3, 0.01)));
}

TEST_P(CodecTest, FeedbackInTimeSendsWhatIsTooSmallForOneStep) {
  at::Tensor residual = Zeros(2);
  at::Tensor next = Zeros(2);
  const at::Tensor received = Zeros(2);
  const at::Tensor encoded = Room(Format::kInt8, 2);
  for (int step = 0; step < 1000; ++step, std::swap(residual, next)) {
    codec_->EncodeGradient(Floats({1, 0.001}), residual, next, encoded);
    codec_->Decode(Format::kInt8, encoded, /*add=*/true, received);
  }
  EXPECT_NEAR(ReadAs<float>(received)[1], 1, 0.5 / 126);
}

TEST_P(CodecTest, AReceiverOfChangesHasTheSendersBitsAndNeverDrifts) {
  std::mt19937 random(1);
  constexpr int kCount = 300;
  std::vector<float> target(kCount, 1);
  at::Tensor held = Floats(target);
  at::Tensor next = Zeros(kCount);
  const at::Tensor received = Floats(target);
  const at::Tensor encoded = Room(Format::kInt8, kCount);
  for (int step = 0; step < 2000; ++step, std::swap(held, next)) {
    for (float& value : target) value += std::uniform_real_distribution<float>(-0.01, 0.01)(random);
    codec_->EncodeChange(Floats(target), held, next, encoded);
    codec_->Decode(Format::kInt8, encoded, /*add=*/true, received);
  }
  EXPECT_TRUE(received.equal(held));
  EXPECT_THAT(ReadAs<float>(received), testing::Pointwise(testing::FloatNear(0.01 / 240), target));
}

TEST_P(CodecTest, GivesTheSameBitsAsThePortableLoops) {
  const std::unique_ptr<Codec> portable = std::move(MakeVectorCodecs().back());
  for (const int64_t count : {1, 127, 128, 129, 65536 + 7}) {
    const auto everything_from = [&](const Codec& codec) {
      std::mt19937 random(count);
      const at::Tensor first = Draw(random, count);
      const at::Tensor second = first.mul(0.3).roll(1);
      const std::vector<at::Tensor> made = {Room(Format::kBfloat16, count),
                                            Room(Format::kInt8, count),
                                            Zeros(count),
                                            Room(Format::kInt8, count),
                                            Zeros(count),
                                            second.clone()};
      codec.EncodeBfloat16(first, made[0]);
      codec.EncodeGradient(first, second, made[2], made[1]);
      codec.EncodeChange(first, second, made[4], made[3]);
      codec.Decode(Format::kBfloat16, made[0], /*add=*/true, made[5]);
      codec.Decode(Format::kInt8, made[1], /*add=*/true, made[5]);
      std::vector<std::vector<uint8_t>> bytes(made.size());
      std::ranges::transform(made, bytes.begin(), ReadAs<uint8_t>);
      return bytes;
    };
    EXPECT_TRUE(everything_from(*codec_) == everything_from(*portable)) << count;
  }
}

INSTANTIATE_TEST_SUITE_P(On, CodecTest, testing::ValuesIn(CodecTest::Names()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace gradsum
