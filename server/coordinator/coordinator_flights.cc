#include <algorithm>
#include <utility>

#include "common/step/clipping.h"
#include "common/step/shares.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {

// Waiting for such a flight would let one straggler hold up the rest.
void Coordinator::DropStaleFlights() {
  constexpr int64_t kFewestToMention = 20;
  for (auto flight = flights_.begin(); flight != flights_.end();) {
    const auto& [worker, attempt] = *flight++;
    if (steps_ - attempt.basis().steps <= job_.consistency().max_staleness()) continue;
    DropFlight(worker);
    ++flights_too_stale_;
    if (flights_too_stale_ >= kFewestToMention && 4 * flights_too_stale_ > flights_started_) {
      WarnOnce(
          "over a quarter of the gradients come too late and are computed again; raise "
          "consistency.max_staleness, to twice the number of workers or more");
    }
  }
}

// With more than S + 1 in flight, one would be sure to come too late.
void Coordinator::StartFlights(std::vector<MemberId> workers) {
  const int64_t most =
      std::min(job_.consistency().max_staleness() + 1, plan_.EndOfEpoch(steps_) - steps_);
  std::erase_if(workers, [&](MemberId id) { return flights_.contains(id); });
  // If not all are needed, those that have prefetched go first.
  std::ranges::stable_partition(
      workers, [&](MemberId id) { return roster_.workers.at(id).next_batch.has_value(); });
  for (const MemberId id : workers) {
    if (std::ssize(flights_) < most && !winding_down_) StartFlight(id);
  }
}

void Coordinator::StartFlight(MemberId id) {
  std::set<int64_t> in_flight;
  for (const auto& [worker, attempt] : flights_) in_flight.insert(attempt.basis().batch);
  std::set<int64_t> spoken_for = in_flight;
  for (const auto& [other, seat] : roster_.workers) {
    if (other != id && seat.next_batch) spoken_for.insert(*seat.next_batch);
  }
  int64_t batch = batches_.FirstBut(spoken_for);
  // What another worker has prefetched comes second to the synchronous order and the epoch's end.
  if (job_.consistency().max_staleness() == 0 || batch >= plan_.EndOfEpoch(steps_)) {
    batch = batches_.FirstBut(in_flight);
  }
  const Sharing sharing(roster_.DevicesOf({id}), one_pass_);
  if (SizeOf(plan_.Batch(batch)) > sharing.Capacity()) {
    if (roster_.workers.size() == 1) return OnTooLittleMemory(sharing.Capacity());
    return Dismiss(id, absl::ResourceExhaustedError(WhyTooLittleMemory(sharing.Capacity())));
  }

  spoken_for.insert(batch);
  const int64_t next = batches_.FirstBut(spoken_for);
  flights_.emplace(id,
                   Assign({id}, batch, {sharing.ForStep(plan_.Batch(batch), plan_.Batch(next))}));
  ++flights_started_;
  WorkerSeat& worker = roster_.workers.at(id);
  worker.unanswered = last_attempt_;
  worker.next_batch = next;
}

void Coordinator::ApplyOldestFlight() {
  const auto oldest = std::ranges::min_element(flights_, {}, [](const auto& flight) {
    return std::pair(!flight.second.Arrived(), flight.second.id());
  });
  if (oldest == flights_.end() || !oldest->second.Arrived()) return;
  Attempt& attempt = attempt_.emplace(std::move(flights_.extract(oldest).mapped()));
  attempt.Renumber(++last_attempt_);
  SayWhatToKeep();
  if (attempt.Complete()) return Advance();
  for (const MemberId shard : roster_.FirstShards(shards_in_use_)) {
    v1::Apply& apply = *ToShard(shard).mutable_apply();
    apply.set_attempt(attempt.id());
    apply.set_base(version_);
    apply.set_gradient(attempt.first_id());
    apply.set_scale(ClipScale(job_.clip_grad_norm(), attempt.GradientNorm()));
  }
}

void Coordinator::DropFlight(MemberId worker) {
  const auto flight = flights_.extract(worker);
  if (const auto seat = roster_.workers.find(worker); seat != roster_.workers.end()) {
    seat->second.next_batch.reset();
    ToWorker(worker).mutable_drop()->set_attempt(flight.mapped().id());
  }
  SayWhatToKeep();
}

void Coordinator::SayWhatToKeep() {
  v1::Keep keep;
  keep.set_last_attempt(last_attempt_);
  keep.add_versions(version_);
  if (attempt_) {
    keep.add_gradients(attempt_->first_id());
    keep.add_versions(attempt_->id());
  }
  for (const auto& [worker, attempt] : flights_) {
    keep.add_gradients(attempt.id());
    keep.add_versions(attempt.basis().version);
  }
  for (const MemberId shard : roster_.FirstShards(shards_in_use_)) {
    *ToShard(shard).mutable_keep() = keep;
  }
}

}  // namespace gradsum
