#include "worker/trainer/batch_collective.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <absl/time/clock.h>

#include "common/base/fault_point.h"
#include "common/protocol/exchange_table.h"
#include "common/protocol/limits.h"
#include "worker/task/watched_tensor.h"

namespace gradsum {

// Tells the agent of a wait once it has become long, and then of its end.
class BatchCollective::WaitNotice {
 public:
  WaitNotice(const BatchCollective& sums, v1::Wait::Kind kind) : sums_(sums), kind_(kind) {}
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

  const BatchCollective& sums_;
  const v1::Wait::Kind kind_;
  bool is_given_ = false;
};

BatchCollective::BatchCollective(const Parts& parts, const v1::DeviceWork& work)
    : parts_(parts), assignment_(work.assignment()), busy_(work.busy_devices()) {
  next_.set_attempt(assignment_.attempt());
}

bool BatchCollective::Sum(const std::string& label, std::vector<double>& numbers,
                          const at::Tensor& values) {
  if (dropped_) return false;
  FaultPoint("exchange");
  const int64_t count = values.defined() ? values.numel() : 0;
  next_.set_label(label);
  next_.set_size(std::ssize(numbers) + count);
  finished_buckets_ = parts_.reducer.finished_buckets();

  const at::Tensor on_host = count == 0 || stays_on_gpus() ? at::Tensor() : values.cpu();
  const absl::Span<double> more(on_host.defined() ? on_host.data_ptr<double>() : nullptr,
                                on_host.defined() ? count : 0);
  std::vector<double> all = numbers;
  all.insert(all.end(), more.begin(), more.end());

  if (!Make([&] { return SumOnHost(absl::MakeSpan(all)); })) return false;
  has_summed_ = true;

  if (count > 0 && stays_on_gpus()) parts_.collective->Sum(values);
  std::copy_n(all.begin(), numbers.size(), numbers.begin());
  std::copy(all.begin() + std::ssize(numbers), all.end(), more.begin());
  if (on_host.defined() && !values.is_cpu()) values.copy_(on_host, /*non_blocking=*/true);
  parts_.reducer.HandOverAgreed(finished_buckets_);
  return true;
}

bool BatchCollective::Make(absl::FunctionRef<bool()> exchange) {
  const int64_t start = SteadyNanos();
  dropped_ = !exchange();
  seconds_ += SecondsBetween(start, SteadyNanos());
  parts_.timeline.Add("", "wait for other devices", start);
  if (!dropped_) next_.set_exchanges(exchanges() + 1);
  return !dropped_;
}

bool BatchCollective::SumOnHost(absl::Span<double> numbers) {
  constexpr size_t kMostAtOnce = std::tuple_size_v<decltype(DeviceBarrier::Slot::numbers)>;
  static_assert(kMostAtOnce <= kMaxExchangeValues);
  for (size_t begin = 0; begin < numbers.size(); begin += kMostAtOnce) {
    const absl::Span<double> piece = numbers.subspan(begin, kMostAtOnce);
    if (busy_ > 1 && !SumOverDevices(piece)) return false;
    if (assignment_.shares() > 1 && !SumOverWorkers(piece)) return false;
  }
  return true;
}

bool BatchCollective::SumOverDevices(absl::Span<double> numbers) {
  const int round = rounds_;
  DeviceBarrier::Slot& own = parts_.barrier.SlotOf(parts_.rank, round);
  own.finished_buckets = finished_buckets_;
  std::ranges::copy(numbers, own.numbers.begin());
  WaitNotice notice(*this, v1::Wait::KIND_FOR_DEVICES);
  if (!Meet(&notice)) return false;

  std::ranges::fill(numbers, 0);
  for (int rank = 0; rank < busy_; ++rank) {
    const DeviceBarrier::Slot& slot = parts_.barrier.SlotOf(rank, round);
    finished_buckets_ = std::min(finished_buckets_, slot.finished_buckets);
    for (size_t i = 0; i < numbers.size(); ++i) numbers[i] += slot.numbers[i];
  }
  return true;
}

bool BatchCollective::SumOverWorkers(absl::Span<double> numbers) {
  auto& sums = parts_.barrier.SlotOf(0, rounds_).numbers;
  if (parts_.rank == 0) {
    v1::ExchangeRequest request;
    request.mutable_values()->Assign(numbers.begin(), numbers.end());
    std::ranges::copy(AskWorkers(std::move(request)).sums(), sums.begin());
  }
  if (!PassBarrier(nullptr)) return false;
  std::copy_n(sums.begin(), numbers.size(), numbers.begin());
  return true;
}

v1::ExchangeResponse BatchCollective::AskWorkers(v1::ExchangeRequest request) {
  request.set_attempt(assignment_.attempt());
  request.set_rank(assignment_.rank());
  request.set_shares(assignment_.shares());
  request.set_label(next_.label());
  WaitNotice notice(*this, v1::Wait::KIND_FOR_WORKERS);
  v1::ExchangeResponse response = parts_.workers(std::move(request), [&] {
    notice.Give();
    return !parts_.barrier.is_dropped();
  });
  if (response.sums().empty() && !response.has_others()) parts_.barrier.Drop();
  return response;
}

std::optional<BatchCollective::Others> BatchCollective::Gather(const PackedCalls& own) {
  if (dropped_) return std::nullopt;
  FaultPoint("exchange");
  next_.set_label(kGatherLabel);
  next_.set_size(0);
  v1::GatherPart sent;
  sent.set_header(own.header);
  sent.set_size(own.bytes.numel());
  if (!stays_on_gpus()) sent.set_data(BytesOf(own.bytes));
  v1::OtherParts received;
  if (!Make([&] { return GatherOnHost(sent.SerializeAsString(), received); })) return std::nullopt;
  if (received.are_too_large()) RefuseLargeGather();

  std::vector<v1::GatherPart> parts;
  int64_t largest = sent.size();
  for (const auto* side : {&received.before(), &received.after()}) {
    for (const std::string& bytes : *side) {
      TORCH_CHECK(parts.emplace_back().ParseFromString(bytes), "a device's gather is damaged");
      largest = std::max(largest, parts.back().size());
    }
  }
  at::Tensor by_rank;
  if (stays_on_gpus() && !GatherOnGpus(own.bytes, largest, by_rank)) {
    dropped_ = true;
    return std::nullopt;
  }
  Others others;
  for (int i = 0; i < std::ssize(parts); ++i) {
    const bool is_before = i < received.before_size();
    std::string& data = *parts[i].mutable_data();
    const at::Tensor bytes =
        stays_on_gpus() ? by_rank[is_before ? i : i + 1]
                        : at::from_blob(data.data(), {std::ssize(data)}, at::kByte)
                              .to(own.bytes.options(), /*non_blocking=*/false, /*copy=*/true);
    (is_before ? others.before : others.after).push_back({parts[i].header(), bytes});
  }
  return others;
}

bool BatchCollective::GatherOnHost(std::string own, v1::OtherParts& others) {
  std::vector<std::string> devices;
  {
    WaitNotice notice(*this, v1::Wait::KIND_FOR_DEVICES);
    if (!GatherOverDevices(std::move(own), &notice, devices)) return false;
  }
  if (assignment_.shares() > 1) {
    if (parts_.rank == 0) {
      v1::ExchangeRequest request;
      request.mutable_parts()->Assign(devices.begin(), devices.end());
      if (std::cmp_greater(request.ByteSizeLong(), kMaxGatherMessageBytes)) RefuseLargeGather();
      others = std::move(*AskWorkers(std::move(request)).mutable_others());
    }
    std::vector<std::string> passed_on;
    if (!GatherOverDevices(busy_ > 1 ? others.SerializeAsString() : "", nullptr, passed_on)) {
      return false;
    }
    TORCH_CHECK(parts_.rank == 0 || others.ParseFromString(passed_on[0]), "a gather is damaged");
  }
  v1::OtherParts later_workers;
  later_workers.mutable_after()->Swap(others.mutable_after());
  for (int rank = 0; rank < busy_; ++rank) {
    if (rank == parts_.rank) continue;
    *(rank < parts_.rank ? others.add_before() : others.add_after()) = std::move(devices[rank]);
  }
  for (std::string& part : *later_workers.mutable_after()) *others.add_after() = std::move(part);
  return true;
}

bool BatchCollective::GatherOverDevices(std::string own, WaitNotice* notice,
                                        std::vector<std::string>& all) {
  static constexpr size_t kMostAtOnce = sizeof(DeviceBarrier::Slot::numbers);
  const auto piece_of = [](size_t bytes, size_t begin) {
    return std::min(bytes - std::min(begin, bytes), kMostAtOnce);
  };
  all.assign(busy_, "");
  for (size_t begin = 0, most = 1; begin < most; begin += kMostAtOnce) {
    const int round = rounds_;
    DeviceBarrier::Slot& slot = parts_.barrier.SlotOf(parts_.rank, round);
    slot.bytes = busy_ > 1 ? own.size() : 0;
    if (begin < slot.bytes) {
      own.copy(reinterpret_cast<char*>(slot.numbers.data()), kMostAtOnce, begin);
    }
    if (!Meet(notice)) return false;
    for (int rank = 0; rank < busy_; ++rank) {
      const DeviceBarrier::Slot& other = parts_.barrier.SlotOf(rank, round);
      most = std::max(most, other.bytes);
      if (rank == parts_.rank) continue;
      all[rank].reserve(other.bytes);
      all[rank].append(reinterpret_cast<const char*>(other.numbers.data()),
                       piece_of(other.bytes, begin));
    }
  }
  all[parts_.rank] = std::move(own);
  return true;
}

bool BatchCollective::GatherOnGpus(const at::Tensor& own, int64_t largest, at::Tensor& all) {
  all = at::zeros({busy_, largest}, own.options());
  all[parts_.rank].narrow(0, 0, own.numel()).copy_(own);
  // No GPU may start the collective before all have found room for it.
  if (!PassBarrier(nullptr)) return false;
  if (largest > 0) parts_.collective->Gather(all[parts_.rank], all.view({-1}));
  return true;
}

bool BatchCollective::Meet(WaitNotice* notice) {
  const int round = rounds_;
  const uint64_t key = std::hash<std::string>()(next_.label()) + next_.size();
  parts_.barrier.SlotOf(parts_.rank, round).key = key;
  if (!PassBarrier(notice)) return false;
  for (int rank = 0; rank < busy_; ++rank) {
    if (parts_.barrier.SlotOf(rank, round).key == key) continue;
    // The agent hears where each device is, names the cause, and drops the attempt.
    if (notice != nullptr) notice->Give();
    while (!parts_.barrier.is_dropped()) absl::SleepFor(kExchangePatience);
    return false;
  }
  return true;
}

// The coordinator's step timeout ends a wait that nothing else does.
bool BatchCollective::PassBarrier(WaitNotice* notice) {
  const int round = rounds_++;
  parts_.barrier.Arrive(busy_);
  while (true) {
    const DeviceBarrier::State state = parts_.barrier.Await(round, busy_, kExchangePatience);
    if (state != DeviceBarrier::State::kClosed) return state == DeviceBarrier::State::kOpen;
    if (notice != nullptr) notice->Give();
  }
}

}  // namespace gradsum
