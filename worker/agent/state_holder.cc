#include "worker/agent/state_holder.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "common/protocol/snapshot.h"

namespace gradsum {
namespace {

// Far more than a killed coordinator leaves unwritten.
constexpr int kMostRecords = 1024;
constexpr size_t kMostRecordBytes = 4 << 20;

void ForgetOldest(google::protobuf::RepeatedPtrField<std::string>& records) {
  if (records.empty()) return;
  const auto most = static_cast<int>(
      std::clamp<size_t>(kMostRecordBytes / (records.rbegin()->size() + 1), 2, kMostRecords));
  if (records.size() > 2 * most) records.DeleteSubrange(0, records.size() - most);
}

// The line as the coordinator will write it, if it lives to hear what the hooks have logged.
std::string WithLogged(const std::string& line, const v1::Committed& committed) {
  auto record = nlohmann::ordered_json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!record.is_object()) return line;
  for (const auto& [name, value] : committed.logged()) record["metric/" + name] = value;
  return record.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true) + '\n';
}

std::pair<int64_t, bool> PlaceOf(const v1::HeldState& state) {
  return {state.position().steps(), state.position().evaluation_due()};
}

}  // namespace

void StateHolder::Commit(v1::Commit commit) {
  v1::DeviceOrder order;
  *order.mutable_commit() = std::move(commit);
  answers_.clear();
  ToAllDevices(order);
  commit_ = std::move(*order.mutable_commit());
}

void StateHolder::FinishCommit(const v1::Commit& commit) {
  v1::WorkRequest request;
  v1::Committed& all = *request.mutable_committed();
  all.set_number(commit.state().id().number());
  for (auto& [rank, own] : answers_) {
    all.set_stops(all.stops() || own.stops());
    all.set_seconds(all.seconds() + own.seconds() / devices_);
    all.mutable_fingerprints()->MergeFrom(own.fingerprints());
    all.mutable_logged()->insert(own.logged().begin(), own.logged().end());
    for (const int tensor : own.written()) description_.set_untrained_hashes(tensor, 0);
  }
  v1::HeldState state = commit.state();
  if (!all.logged().empty()) {
    for (std::string& line : *state.mutable_records()) line = WithLogged(line, all);
  }
  if (all.stops()) {
    // As the coordinator will, if it lives to hear of this.
    state.mutable_position()->set_stopped(true);
    state.mutable_position()->set_evaluation_due(commit.kind() == v1::Commit::KIND_STEP &&
                                                 description_.eval().size() > 0);
  }
  Hold(std::move(state));
  io_.ToCoordinator(std::move(request));
}

void StateHolder::Hold(v1::HeldState state) {
  if (held_) {
    held_->mutable_records()->MergeFrom(state.records());
    state.mutable_records()->Swap(held_->mutable_records());
    ForgetOldest(*state.mutable_records());
  }
  held_ = std::move(state);
}

void StateHolder::Obey(v1::WorkResponse order) {
  if (order.has_snapshot_part()) return Receive(std::move(*order.mutable_snapshot_part()));
  if (order.has_snapshot_request()) {
    outgoing_.clear();
    transfer_ = order.snapshot_request().transfer();
    parts_on_their_way_ = 0;
    is_copying_ = true;
    v1::DeviceOrder passed_on;
    *passed_on.mutable_snapshot_request() = order.snapshot_request();
    return io_.ToDevice(0, passed_on);
  }
  if (order.snapshot_taken().transfer() != transfer_) return;
  --parts_on_their_way_;
  if (order.snapshot_taken().cancels()) {
    transfer_ = 0;
    outgoing_.clear();
  }
  SendParts();
}

bool StateHolder::OnDevice(int rank, v1::DeviceEvent& event) {
  if (event.has_committed()) {
    answers_[rank] = std::move(*event.mutable_committed());
    if (commit_ && std::ssize(answers_) == devices_) {
      const v1::Commit commit = std::move(*commit_);
      commit_.reset();
      FinishCommit(commit);
    }
    return true;
  }
  if (!event.has_snapshot_part()) return false;
  v1::SnapshotPart& part = *event.mutable_snapshot_part();
  if (part.has_end() && (part.transfer() == transfer_ || transfer_ == 0)) is_copying_ = false;
  if (part.transfer() == transfer_) outgoing_.push_back(std::move(part));
  SendParts();
  return true;
}

void StateHolder::SendParts() {
  for (; !outgoing_.empty() && parts_on_their_way_ < kSnapshotWindow; outgoing_.pop_front()) {
    v1::WorkRequest request;
    *request.mutable_snapshot_part() = std::move(outgoing_.front());
    ++parts_on_their_way_;
    io_.ToCoordinator(std::move(request));
  }
}

void StateHolder::Receive(v1::SnapshotPart part) {
  if (part.has_header()) incoming_.clear();
  if (!part.has_end()) {
    v1::WorkRequest request;
    request.mutable_snapshot_taken()->set_transfer(part.transfer());
    incoming_.push_back(std::move(part));
    return io_.ToCoordinator(std::move(request));
  }
  if (part.end().code() != 0 || incoming_.empty()) return incoming_.clear();
  const auto& hashes = incoming_.front().header().untrained_hashes();
  if (hashes.size() == description_.untrained_hashes_size()) {
    *description_.mutable_untrained_hashes() = hashes;
  }
  // The records of a worker that has missed steps would have a gap.
  if (held_ && PlaceOf(*held_) != PlaceOf(part.state())) held_.reset();
  Hold(part.state());
  incoming_.push_back(std::move(part));
  for (v1::DeviceOrder order; !incoming_.empty(); incoming_.pop_front()) {
    *order.mutable_snapshot_part() = std::move(incoming_.front());
    ToAllDevices(order);
  }
}

void StateHolder::ForgetTransfers() {
  transfer_ = 0;
  outgoing_.clear();
  incoming_.clear();
}

// The first device goes last, so that its threads don't take the core from this one early.
void StateHolder::ToAllDevices(const v1::DeviceOrder& order) {
  for (int rank = devices_ - 1; rank >= 0; --rank) io_.ToDevice(rank, order);
}

}  // namespace gradsum
