#pragma once

#include <deque>
#include <utility>

#include "gradsum/v1/device.pb.h"
#include "tests/simulation/updater.h"

namespace gradsum::simulation {

// Stands in for a Trainer: computes the Problem's gradients, and checks what it is given.
class Device {
 public:
  using Send = Updater::Send;

  // It loads its weights, or the sum of the gradients, from `staged`.
  Device(const Problem& problem, Schedule& schedule, const Weights& staged, Send send)
      : problem_(problem), schedule_(schedule), staged_(staged), send_(std::move(send)) {}

  void OfferActions();
  const Replica& replica() const { return replica_; }
  const Updater& updater() const { return updater_; }

  std::deque<v1::DeviceOrder> orders;
  // The dense part of its gradient, or of the weights that it uploads.
  Weights outgoing = {};

 private:
  enum class Stage : uint8_t { kIdle, kFetching, kExchanging, kComputing };

  void Obey(const v1::DeviceOrder& order);
  void Upload();
  void Begin(const v1::DeviceWork& work);
  void TakePartInRound(const v1::DeviceOrder& order);
  void Forward();
  void Backward();
  void SendBucket();
  void Redo(v1::Redo::Cause cause, int64_t samples = 0);

  const Problem& problem_;
  Schedule& schedule_;
  const Weights& staged_;
  const Send send_;
  const int speed_ = schedule_.AnySpeed();
  // The most samples that fit in a pass.
  const int64_t memory_ = 1 + schedule_.Below(12);

  int rank_ = 0;
  bool is_torn_ = false;
  Stage stage_ = Stage::kIdle;
  v1::DeviceWork work_;
  // What came while it waited for rows.
  std::deque<v1::DeviceOrder> unread_;
  Weights sum_of_round_ = {};
  Replica replica_;
  Updater updater_{problem_, schedule_, replica_, send_};
};

}  // namespace gradsum::simulation
