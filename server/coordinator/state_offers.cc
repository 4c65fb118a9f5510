#include "server/coordinator/state_offers.h"

#include <algorithm>

namespace gradsum {
namespace {

// Workers dial a restarted server at about the same time. A late one would need a snapshot.
constexpr absl::Duration kTimeForOtherCopies = absl::Milliseconds(1500);

std::pair<int64_t, bool> OrderOf(const v1::Position& position) {
  return {position.steps(), !position.evaluation_due()};
}

}  // namespace

std::optional<v1::HeldState> StateOffers::Newest() const {
  std::optional<v1::HeldState> newest;
  for (const auto& [id, worker] : members_.workers) {
    if (!worker.offer || worker.state != WorkerInfo::State::kReady) continue;
    const v1::HeldState& offer = *worker.offer;
    if (offer.position().steps() < 0 || !run_.plan.Reaches(offer.position().steps())) {
      continue;
    }
    if (!newest || offer.id().number() > newest->id().number()) newest = offer;
    if (offer.id().number() != newest->id().number()) continue;
    // Only the leader's hook may have called for the stop, and a joiner has fewer records.
    if (offer.position().stopped()) *newest->mutable_position() = offer.position();
    if (offer.records_size() > newest->records_size()) *newest->mutable_records() = offer.records();
  }
  if (newest && run_.resume &&
      OrderOf(newest->position()) < OrderOf(run_.resume->checkpoint.position())) {
    return std::nullopt;
  }
  return newest;
}

bool StateOffers::AreWorthWaitingFor() {
  const CoordinatorOptions& options = run_.options;
  int64_t offers = 0;
  for (const auto& [id, worker] : members_.workers) {
    if (!worker.offer) continue;
    if (worker.state != WorkerInfo::State::kReady) return true;
    ++offers;
  }
  if (const std::optional<v1::HeldState> newest = Newest();
      newest && newest->position().steps() >= options.logged_steps) {
    if (!complete_since_) complete_since_ = run_.now;
    return offers < newest->holders() && run_.now - *complete_since_ < kTimeForOtherCopies;
  }
  const bool waits = options.lineage.incarnation != 0 && options.logged_steps > run_.steps &&
                     options.others_may_join && run_.now < options.patience;
  if (waits && run_.out.IsNew("offers")) {
    run_.out.Say(absl::StrCat("waiting up to ", absl::FormatDuration(options.patience),
                              " for a worker that still holds step ", options.logged_steps));
  }
  return waits;
}

}  // namespace gradsum
