#include "server/runtime/disk_port.h"

#include <algorithm>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/layout/tensor_spec.h"
#include "common/protocol/protocol.h"

namespace gradsum {

class DiskPort::Arriving final : public SnapshotSource {
 public:
  Arriving(DiskPort& port, uint64_t transfer) : port_(port), transfer_(transfer) {}

  absl::Status ReadHeader() {
    GRADSUM_RETURN_IF_ERROR(TakePart());
    header_ = std::move(*part_.mutable_header());
    return absl::OkStatus();
  }

  const v1::SnapshotHeader& header() const override { return header_; }

  absl::Status Read(absl::Span<char> bytes) override {
    while (!bytes.empty()) {
      if (used_ == part_.data().size()) GRADSUM_RETURN_IF_ERROR(TakePart());
      const size_t copied = part_.data().copy(bytes.data(), bytes.size(), used_);
      used_ += copied;
      bytes.remove_prefix(copied);
    }
    return absl::OkStatus();
  }

  // Frees the source of whatever is left, which may be only the last part.
  void Cancel() { Answer(/*cancels=*/true); }

 private:
  absl::Status TakePart() {
    FaultPoint("snapshot");
    GRADSUM_ASSIGN_OR_RETURN(v1::WorkResponse message, port_.Await(transfer_));
    part_ = std::move(*message.mutable_snapshot_part());
    used_ = 0;
    if (part_.has_end()) {
      GRADSUM_RETURN_IF_ERROR(ToStatus(part_.end()));
      return absl::DataLossError("a worker's snapshot ended early");
    }
    Answer(/*cancels=*/false);
    return absl::OkStatus();
  }

  void Answer(bool cancels) {
    v1::WorkRequest answer;
    answer.mutable_snapshot_taken()->set_transfer(transfer_);
    answer.mutable_snapshot_taken()->set_cancels(cancels);
    port_.to_coordinator_(answer);
  }

  DiskPort& port_;
  const uint64_t transfer_;
  v1::SnapshotHeader header_;
  v1::SnapshotPart part_;
  size_t used_ = 0;
};

absl::StatusOr<v1::WorkResponse> DiskPort::Await(uint64_t transfer) {
  while (std::optional<v1::WorkResponse> message = inbox_.Pop()) {
    const uint64_t own =
        std::max(message->snapshot_part().transfer(), message->snapshot_taken().transfer());
    if (own == transfer) return *std::move(message);
  }
  return absl::UnavailableError("the coordinator has ended");
}

absl::Status DiskPort::Receive(const std::function<absl::Status(SnapshotSource&)>& use) {
  GRADSUM_ASSIGN_OR_RETURN(const v1::WorkResponse first, Await(0));
  Arriving snapshot(*this, first.snapshot_request().transfer());
  absl::Status status = snapshot.ReadHeader();
  if (status.ok()) status = use(snapshot);
  snapshot.Cancel();
  return status;
}

void DiskPort::Send(const Open& open) {
  const absl::StatusOr<v1::WorkResponse> first = Await(0);
  if (!first.ok()) return;
  const v1::SnapshotRequest& request = first->snapshot_request();
  v1::WorkRequest message;
  v1::SnapshotPart& part = *message.mutable_snapshot_part();
  part.set_transfer(request.transfer());
  int sent = 0;
  // Returns false once no more is wanted.
  const auto send = [&] {
    if (++sent > kSnapshotWindow) {
      const absl::StatusOr<v1::WorkResponse> answer = Await(request.transfer());
      if (!answer.ok() || answer->snapshot_taken().cancels()) return false;
    }
    to_coordinator_(message);
    return true;
  };
  const auto source = open(request.known_hashes());
  absl::Status status = source.status();
  if (status.ok()) {
    const v1::SnapshotHeader& header = *part.mutable_header() = (*source)->header();
    size_t left = 0;
    for (const auto* specs : {&header.model(), &header.optimizer()}) {
      for (const v1::TensorSpec& spec : *specs) left += ByteCount(spec);
    }
    if (!send()) return;
    for (; left > 0 && status.ok(); left -= part.data().size()) {
      FaultPoint("restore");
      part.mutable_data()->resize(std::min(left, kSnapshotPartBytes));
      status = (*source)->Read(absl::MakeSpan(*part.mutable_data()));
      if (status.ok() && !send()) return;
    }
  }
  *part.mutable_end() = ToOutcome(status);
  send();
}

}  // namespace gradsum
