#include "server/shard/sum_store.h"

#include <array>
#include <atomic>

#include <ATen/ops/dot.h>
#include <ATen/ops/zeros.h>

#include "common/codec/codec.h"
#include "common/codec/decode_fragments.h"
#include "common/codec/wire_formats.h"
#include "common/tensor/wrap.h"

namespace gradsum {
namespace {

class SumStore final : public ChunkStore {
 public:
  SumStore(const v1::ShardSetup& setup, const Layout& layout, VersionLedger& ledger,
           Observer& observer)
      : ChunkStore(setup, layout, ledger, observer),
        wire_(FormatOf(setup.wire())),
        type_(layout.holds_doubles() ? at::kDouble : at::kFloat),
        sums_(chunks_.size()) {
    for (int64_t index = 0; ChunkSum& sum : sums_) {
      const int64_t size = layout.Chunk(layout.placement().PartAt(setup.index(), index++)).size;
      sum.values = at::zeros({size}, at::kFloat).view(type_);
      if (wire_ == Format::kFloat32) continue;
      sum.encoded = at::zeros({EncodedBytes(wire_, size)}, at::kByte);
      sum.residuals = {sum.values.clone(), sum.values.clone()};
    }
  }

  // One copy is enough, since no step commits before every worker has its sum.
  Bytes Pulled(int /*slot*/, size_t index, v1::PullRequest::Form /*form*/) const override {
    return MemoryOf(wire_ == Format::kFloat32 ? sums_[index].values : sums_[index].encoded);
  }

  double SquaredNorm() override {
    double total = 0;
    for (const ChunkSum& sum : sums_) total += sum.squared_norm;
    return total;
  }

  // The devices clip.
  void Update(const ShardAttempt& /*attempt*/, double /*scale*/) override {}

  absl::Status Restore(const v1::PushHeader& /*upload*/, int64_t /*part*/,
                       const v1::ChunkState& /*state*/) override {
    return NoState();
  }
  absl::Status Hold(uint64_t /*version*/) override { return absl::OkStatus(); }
  absl::StatusOr<v1::ChunkState> ReadHeld(uint64_t /*version*/, int64_t /*part*/) override {
    return NoState();
  }

 private:
  struct ChunkSum {
    at::Tensor values;
    std::atomic<double> squared_norm = 0;
    at::Tensor encoded;
    // What rounding has lost of the sums so far, by slot, so that only a commit changes it.
    std::array<at::Tensor, 2> residuals;
  };

  static absl::Status NoState() { return absl::OutOfRangeError("this shard holds no weights"); }

  void Sum(const ShardAttempt& attempt, size_t index, const Fragments& values) override {
    ChunkSum& sum = sums_[index];
    DecodeFragments(wire_, values, /*add=*/chunks_[index].shares > 1, sum.values);
    if (chunks_[index].shares < attempt.shares) return;
    sum.squared_norm = at::dot(sum.values, sum.values).item<double>();
    Encode(sum, sum.residuals[1 - attempt.slot], sum.residuals[attempt.slot]);
    observer_.OnSummed(attempt);
    observer_.OnUpdated(attempt, index);
  }

  // Error feedback: what rounding loses of this sum goes out with the next.
  void Encode(const ChunkSum& sum, const at::Tensor& residual, const at::Tensor& next) const {
    if (wire_ == Format::kInt8) codec_.EncodeGradient(sum.values, residual, next, sum.encoded);
    if (wire_ != Format::kBfloat16) return;
    codec_.EncodeBfloat16(sum.values.add_(residual), sum.encoded);
    codec_.Decode(wire_, sum.encoded, /*add=*/false, next);
    next.neg_().add_(sum.values);
  }

  const Format wire_;
  const at::ScalarType type_;
  const Codec& codec_ = CodecFor(c10::kCPU);
  std::vector<ChunkSum> sums_;
};

}  // namespace

std::unique_ptr<ChunkStore> MakeSumStore(const v1::ShardSetup& setup, const Layout& layout,
                                         VersionLedger& ledger, Store::Observer& observer) {
  return std::make_unique<SumStore>(setup, layout, ledger, observer);
}

}  // namespace gradsum
