#include "common/base/fault_point.h"
#include "common/protocol/protocol.h"
#include "worker/trainer/exchanger.h"
#include "worker/trainer/updater.h"

namespace gradsum {
namespace {

// The shards hold the weights, and the coordinator the rest of the model's state.
class ShardUpdater final : public Updater {
 public:
  explicit ShardUpdater(const Parts& parts) : parts_(parts) {}

  bool holds_state() const override { return false; }

  // The first device contributes its weights and sends its untrained tensors.
  void Upload() override {
    parts_.reducer.ContributeWeights(parts_.rank == 0, parts_.bucket_sender(/*lr_factor=*/0));
    if (parts_.rank != 0) return;
    FaultPoint("upload");
    const std::vector<at::Tensor>& untrained = parts_.runner.replica().untrained();
    for (int i = 0; i < std::ssize(untrained); ++i) {
      // One at a time, as frozen weights may be larger than this host's free memory.
      ForEachPiece(i, BytesOf(untrained[i]), [&](v1::StatePiece piece) {
        v1::DeviceEvent event;
        *event.mutable_piece() = std::move(piece);
        parts_.agent.Write(event);
        AwaitOrder(parts_.agent);
      });
    }
  }

  void BeginAttempt(const v1::DeviceWork& work) override {
    if (work.load_weights()) parts_.reducer.LoadWeights();
    parts_.runner.state().RunAhead(work.changes_ahead());
  }

  void Obey(const v1::DeviceOrder& order) override {
    for (const v1::StatePiece& piece : order.state().pieces()) parts_.runner.state().Receive(piece);
  }

 private:
  const Parts parts_;
};

}  // namespace

std::unique_ptr<Updater> MakeShardUpdater(const Updater::Parts& parts) {
  return std::make_unique<ShardUpdater>(parts);
}

}  // namespace gradsum
