#include "common/codec/encoders.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "common/codec/codec.h"

namespace gradsum {
namespace {

at::Tensor Part(const at::Tensor& floats, Extent extent) {
  return floats.narrow(0, extent.begin, extent.size);
}

// Room for both versions of a shard's chunks, in one format.
class ChunkSlots {
 public:
  ChunkSlots(Format format, int64_t chunks, int64_t chunk_size)
      : format_(format),
        bytes_(at::zeros({2, chunks, EncodedBytes(format, chunk_size)}, at::kByte)) {}

  at::Tensor At(int slot, int64_t index, const at::Tensor& weights) const {
    return bytes_[slot][index].narrow(0, 0, EncodedBytes(format_, weights.numel()));
  }

 private:
  const Format format_;
  const at::Tensor bytes_;
};

class Bfloat16WorkerEncoder final : public WorkerEncoder {
 public:
  explicit Bfloat16WorkerEncoder(const StagingArrays& arrays) : arrays_(arrays) {}

  void EncodeGradient(Extent extent) override {
    codec_.EncodeBfloat16(Part(arrays_.gradient(0), extent),
                          arrays_.Outgoing(extent, Format::kBfloat16));
  }
  void Arrived(Extent extent) override {
    codec_.Decode(Format::kBfloat16, arrays_.Incoming(extent, Format::kBfloat16), /*add=*/false,
                  Part(arrays_.weights(), extent));
  }

  void AdoptSum(bool /*pushed*/) override { Arrived({0, arrays_.shape().size}); }

 private:
  const StagingArrays& arrays_;
  const Codec& codec_ = CodecFor(arrays_.weights().device());
};

class Bfloat16ShardEncoder final : public ShardEncoder {
 public:
  Bfloat16ShardEncoder(int64_t chunks, int64_t chunk_size)
      : encoded_(Format::kBfloat16, chunks, chunk_size) {}

  void Encode(int slot, int64_t index, const at::Tensor& weights, bool /*is_update*/) override {
    CodecFor(c10::kCPU).EncodeBfloat16(weights, encoded_.At(slot, index, weights));
  }
  at::Tensor Encoded(int slot, int64_t index, const at::Tensor& weights,
                     bool /*as_update*/) const override {
    return encoded_.At(slot, index, weights);
  }

 private:
  const ChunkSlots encoded_;
};

// Carries what rounding loses of one gradient over to the next. That residual and the weights
// change only in Adopt, so an attempt that is dropped or skipped leaves no trace.
class Int8WorkerEncoder final : public WorkerEncoder {
 public:
  explicit Int8WorkerEncoder(const StagingArrays& arrays) : arrays_(arrays) {}

  void EncodeGradient(Extent extent) override {
    codec_.EncodeGradient(Part(arrays_.gradient(0), extent), Part(residual_, extent),
                          Part(next_residual_, extent), arrays_.Outgoing(extent, Format::kInt8));
  }
  void Adopt(bool as_update) override {
    if (!as_update) {
      // This worker has missed a step, and can't know whether its last gradient counted.
      residual_.zero_();
      return;
    }
    std::swap(residual_, next_residual_);
    Decode(/*add=*/true);
  }

  void AdoptSum(bool pushed) override {
    if (pushed) std::swap(residual_, next_residual_);
    Decode(/*add=*/false);
  }

 private:
  void Decode(bool add) const {
    // In pieces, which bounds what a GPU needs for temporaries.
    constexpr int64_t kPiece = 1 << 24;
    for (int64_t begin = 0, size = arrays_.shape().size; begin < size; begin += kPiece) {
      const Extent piece = {begin, std::min(kPiece, size - begin)};
      codec_.Decode(Format::kInt8, arrays_.Incoming(piece, Format::kInt8), add,
                    Part(arrays_.weights(), piece));
    }
  }

  const StagingArrays& arrays_;
  const Codec& codec_ = CodecFor(arrays_.weights().device());
  at::Tensor residual_ = at::zeros_like(arrays_.weights());
  at::Tensor next_residual_ = at::zeros_like(arrays_.weights());
};

// Sends each step as a change. Keeps a mirror of the weights that workers hold, so that what
// rounding loses is part of the next change, and so that a worker that joins gets the same bits.
class Int8ShardEncoder final : public ShardEncoder {
 public:
  Int8ShardEncoder(int64_t chunks, int64_t chunk_size)
      : changes_(Format::kInt8, chunks, chunk_size),
        mirror_(Format::kFloat32, chunks, chunk_size) {}

  void Encode(int slot, int64_t index, const at::Tensor& weights, bool is_update) override {
    const auto mirror = [&](int which) {
      return mirror_.At(which, index, weights).view(at::kFloat);
    };
    if (!is_update) {
      mirror(slot).copy_(weights);
      return;
    }
    CodecFor(c10::kCPU).EncodeChange(weights, mirror(1 - slot), mirror(slot),
                                     changes_.At(slot, index, weights));
  }
  at::Tensor Encoded(int slot, int64_t index, const at::Tensor& weights,
                     bool as_update) const override {
    return (as_update ? changes_ : mirror_).At(slot, index, weights);
  }

 private:
  const ChunkSlots changes_;
  const ChunkSlots mirror_;
};

}  // namespace

std::unique_ptr<WorkerEncoder> MakeWorkerEncoder(const StagingArrays& arrays) {
  const Format wire = arrays.shape().wire;
  if (wire == Format::kBfloat16) return std::make_unique<Bfloat16WorkerEncoder>(arrays);
  if (wire == Format::kInt8) return std::make_unique<Int8WorkerEncoder>(arrays);
  return std::make_unique<WorkerEncoder>();
}

std::unique_ptr<ShardEncoder> MakeShardEncoder(Format wire, int64_t chunks, int64_t chunk_size) {
  if (wire == Format::kBfloat16) {
    return std::make_unique<Bfloat16ShardEncoder>(chunks, chunk_size);
  }
  if (wire == Format::kInt8) return std::make_unique<Int8ShardEncoder>(chunks, chunk_size);
  return std::make_unique<ShardEncoder>();
}

}  // namespace gradsum
