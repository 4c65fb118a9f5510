#include "worker/trainer/batch_sums.h"

#include <algorithm>
#include <utility>

#include <absl/time/clock.h>

#include "common/base/fault_point.h"
#include "common/protocol/exchange_table.h"
#include "common/protocol/limits.h"

namespace gradsum {

// Tells the agent of a wait once it has become long, and then of its end.
class BatchSums::WaitNotice {
 public:
  WaitNotice(const BatchSums& sums, v1::Wait::Kind kind) : sums_(sums), kind_(kind) {}
  WaitNotice(const WaitNotice&) = delete;
  WaitNotice& operator=(const WaitNotice&) = delete;
  ~WaitNotice() {
    if (is_given_) Send(v1::Wait::KIND_UNSPECIFIED);
  }

  void Give() {
    if (!std::exchange(is_given_, true)) Send(kind_);
  }

 private:
  void Send(v1::Wait::Kind kind) const {
    v1::DeviceEvent event;
    (*event.mutable_wait() = sums_.next_).set_kind(kind);
    sums_.parts_.agent.Write(event);
  }

  const BatchSums& sums_;
  const v1::Wait::Kind kind_;
  bool is_given_ = false;
};

BatchSums::BatchSums(const Parts& parts, const v1::DeviceWork& work)
    : parts_(parts), assignment_(work.assignment()), busy_(work.busy_devices()) {
  next_.set_attempt(assignment_.attempt());
}

bool BatchSums::Sum(const std::string& label, std::vector<double>& numbers,
                    const at::Tensor& values) {
  if (dropped_) return false;
  FaultPoint("exchange");
  const int64_t count = values.defined() ? values.numel() : 0;
  next_.set_label(label);
  next_.set_size(std::ssize(numbers) + count);
  finished_buckets_ = parts_.reducer.finished_buckets();

  // A collective needs every GPU, and no other worker can be reached without the host.
  const bool stays_on_gpus =
      parts_.collective != nullptr && busy_ == parts_.devices && assignment_.shares() == 1;
  const at::Tensor on_host = count == 0 || stays_on_gpus ? at::Tensor() : values.cpu();
  const absl::Span<double> more(on_host.defined() ? on_host.data_ptr<double>() : nullptr,
                                on_host.defined() ? count : 0);
  std::vector<double> all = numbers;
  all.insert(all.end(), more.begin(), more.end());

  const int64_t start = SteadyNanos();
  dropped_ = !SumOnHost(absl::MakeSpan(all));
  seconds_ += SecondsBetween(start, SteadyNanos());
  parts_.timeline.Add("", "wait for other devices", start);
  if (dropped_) return false;
  next_.set_exchanges(exchanges() + 1);

  if (count > 0 && stays_on_gpus) parts_.collective->Sum(values);
  std::copy_n(all.begin(), numbers.size(), numbers.begin());
  std::copy(all.begin() + std::ssize(numbers), all.end(), more.begin());
  if (on_host.defined() && !values.is_cpu()) values.copy_(on_host, /*non_blocking=*/true);
  parts_.reducer.HandOverAgreed(finished_buckets_);
  return true;
}

bool BatchSums::SumOnHost(absl::Span<double> numbers) {
  constexpr size_t kMostAtOnce = std::tuple_size_v<decltype(DeviceBarrier::Slot::numbers)>;
  static_assert(kMostAtOnce <= kMaxExchangeValues);
  for (size_t begin = 0; begin < numbers.size(); begin += kMostAtOnce) {
    const absl::Span<double> piece = numbers.subspan(begin, kMostAtOnce);
    if (busy_ > 1 && !SumOverDevices(piece)) return false;
    if (assignment_.shares() > 1 && !SumOverWorkers(piece)) return false;
  }
  return true;
}

bool BatchSums::SumOverDevices(absl::Span<double> numbers) {
  const int round = rounds_;
  DeviceBarrier::Slot& own = parts_.barrier.SlotOf(parts_.rank, round);
  own.key = std::hash<std::string>()(next_.label()) + next_.size();
  own.finished_buckets = finished_buckets_;
  std::ranges::copy(numbers, own.numbers.begin());
  WaitNotice notice(*this, v1::Wait::KIND_FOR_DEVICES);
  if (!PassBarrier(&notice)) return false;

  std::ranges::fill(numbers, 0);
  for (int rank = 0; rank < busy_; ++rank) {
    const DeviceBarrier::Slot& slot = parts_.barrier.SlotOf(rank, round);
    if (slot.key != own.key) {
      // The agent hears where each device is, names the cause, and drops the attempt.
      notice.Give();
      while (!parts_.barrier.is_dropped()) absl::SleepFor(kExchangePatience);
      return false;
    }
    finished_buckets_ = std::min(finished_buckets_, slot.finished_buckets);
    for (size_t i = 0; i < numbers.size(); ++i) numbers[i] += slot.numbers[i];
  }
  return true;
}

bool BatchSums::SumOverWorkers(absl::Span<double> numbers) {
  auto& sums = parts_.barrier.SlotOf(0, rounds_).numbers;
  if (parts_.rank == 0) {
    v1::ExchangeRequest request;
    request.set_attempt(assignment_.attempt());
    request.set_rank(assignment_.rank());
    request.set_shares(assignment_.shares());
    request.set_label(next_.label());
    request.mutable_values()->Assign(numbers.begin(), numbers.end());
    WaitNotice notice(*this, v1::Wait::KIND_FOR_WORKERS);
    const v1::ExchangeResponse response = parts_.workers(std::move(request), [&] {
      notice.Give();
      return !parts_.barrier.is_dropped();
    });
    if (response.sums().empty()) parts_.barrier.Drop();
    std::ranges::copy(response.sums(), sums.begin());
  }
  if (!PassBarrier(nullptr)) return false;
  std::copy_n(sums.begin(), numbers.size(), numbers.begin());
  return true;
}

// The coordinator's step timeout ends a wait that nothing else does.
bool BatchSums::PassBarrier(WaitNotice* notice) {
  const int round = rounds_++;
  parts_.barrier.Arrive(busy_);
  while (true) {
    const DeviceBarrier::State state = parts_.barrier.Await(round, busy_, kExchangePatience);
    if (state != DeviceBarrier::State::kClosed) return state == DeviceBarrier::State::kOpen;
    if (notice != nullptr) notice->Give();
  }
}

}  // namespace gradsum
