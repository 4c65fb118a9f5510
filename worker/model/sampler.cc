#include "worker/model/sampler.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/empty.h>
#include <absl/strings/str_cat.h>

#include "common/base/checksum.h"
#include "common/base/input_error.h"
#include "common/base/random.h"
#include "common/config/sample_order.h"
#include "common/protocol/limits.h"
#include "common/protocol/shares.h"
#include "common/tensor/guard.h"
#include "worker/task/watched_tensor.h"

namespace gradsum {
namespace {

// Later epochs are expected to be as long as the last of these.
constexpr int64_t kMostEpochsForecast = 1000;

struct Source {
  const v1::Job& job;
  DataSource& data;
  Split split;
  DataSource::DatasetFacts facts;

  v1::DatasetSpec Spec() const {
    v1::DatasetSpec spec;
    spec.set_size(facts.size);
    spec.set_fingerprint(facts.fingerprint);
    spec.set_is_stream(facts.is_stream);
    return spec;
  }

  // `key` tells the sample from the epoch's others.
  void Add(int64_t index, int64_t epoch, int64_t key, SampleRequest& request) const {
    const SeedUse use = split == Split::kTrain ? SeedUse::kTrainSample : SeedUse::kEvalSample;
    request.indices.push_back(index);
    request.seeds.push_back(DeriveSeed(job.seed(), use, {epoch, key}));
  }
};

v1::Range Positions(int64_t begin, int64_t end) {
  v1::Range range;
  range.set_begin(begin);
  range.set_end(end);
  return range;
}

v1::Range Within(v1::Range range, int64_t size) {
  range.set_end(std::min(range.end(), size));
  return range;
}

// The job's `shuffle` for training, and the set's own order for evaluation.
class JobOrder final : public Sampler {
 public:
  explicit JobOrder(const Source& source) : source_(source) {}

  v1::DatasetSpec Describe() override { return source_.Spec(); }

  SampleRequest RequestFor(const v1::Range& range) override {
    SampleRequest request{.split = source_.split};
    for (int64_t position = range.begin(); position < range.end(); ++position) {
      const int64_t index = source_.split == Split::kTrain
                                ? SampleAt(source_.job, trial_size(), range.epoch(), position)
                                : position;
      source_.Add(index, range.epoch(), index, request);
    }
    return request;
  }

  int64_t trial_size() override { return source_.facts.size; }
  SampleRequest TrialRequest(int64_t begin, int64_t end) override {
    return RequestFor(Positions(begin, end));
  }
  SampleRequest TrialRequestNear(const v1::Range& range) override {
    return RequestFor(Within(range, trial_size()));
  }

 private:
  const Source source_;
};

// The task's sample_order. An epoch's order is asked for in its first step and not before, since it
// may follow from state that the last hook has changed.
class TaskOrder final : public Sampler {
 public:
  TaskOrder(const Source& source, std::function<void()> restore_state)
      : source_(source), restore_state_(std::move(restore_state)), first_(Draw(0, 0)) {
    if (Draw(0, 0).facts.order_checksum() != first_.facts.order_checksum()) {
      throw InputError(
          "the task's sample_order gives two orders for one epoch, so workers that join and "
          "resumed runs would not agree on it.\nFix: make a new sampler in each call. Let it draw "
          "from the global generators, which gradsum seeds, or seed its own from epochs_done");
    }
    sizes_ = {first_.facts.size()};
    // A later order may need state that only training will make.
    Guard([&] {
      const int64_t batch = source_.job.batch_size();
      for (int64_t steps = 0;
           std::ssize(sizes_) < std::min(source_.job.epochs(), kMostEpochsForecast);) {
        steps += (sizes_.back() + (source_.job.drop_last() ? 0 : batch - 1)) / batch;
        const int64_t epoch = std::ssize(sizes_);
        sizes_.push_back(source_.data.OrderSize({steps, epoch}, SeedOf(epoch)));
      }
    }).IgnoreError();
    while (sizes_.size() > 1 && sizes_.back() == sizes_[sizes_.size() - 2]) sizes_.pop_back();
  }

  v1::DatasetSpec Describe() override {
    v1::DatasetSpec spec = source_.Spec();
    spec.mutable_epoch_sizes()->Assign(sizes_.begin(), sizes_.end());
    v1::FieldDigest& digest = *spec.add_fields();
    digest.set_name("the first epoch's sample_order");
    digest.set_checksum(first_.facts.order_checksum());
    return spec;
  }

  SampleRequest RequestFor(const v1::Range& range) override {
    return RequestIn(OrderOf(range), range);
  }
  bool CanLoadAhead(const v1::Range& range) override { return range.has_known(); }

  std::optional<v1::EpochFacts> FindNews(const v1::Range& range,
                                         const v1::StreamNotes& /*notes*/) override {
    const v1::EpochFacts& own = OrderOf(range).facts;
    if (!range.has_known()) return own;
    if (own.order_checksum() == range.known().order_checksum()) return std::nullopt;
    throw InputError(absl::StrCat(
        "the task's sample_order gives another order for epoch ", range.epoch() + 1,
        " than it gave on another device or before the job resumed.\nFix: let the order follow "
        "only from epochs_done, the global generators, and checkpointed state that changes between "
        "epochs. To go on with the new order, resume with --allow-change data"));
  }

  // The state that an order follows from may change during its epoch, so the coordinator keeps it.
  void AddBookmarkTo(v1::StreamNotes& notes, const v1::Range& range) override {
    const at::Tensor& indices = OrderOf(range).indices;
    if (range.begin() > 0 || std::cmp_greater(indices.nbytes(), kMaxBookmarkBytes)) return;
    v1::Bookmark& bookmark = *notes.add_bookmarks();
    bookmark.set_epoch(range.epoch());
    bookmark.set_data(BytesOf(indices));
  }

  void Receive(const v1::Bookmark& bookmark) override {
    const int64_t size = std::ssize(bookmark.data()) / static_cast<int64_t>(sizeof(int64_t));
    if (size == 0) return;
    const at::Tensor indices = at::empty({size}, at::kLong);
    bookmark.data().copy(static_cast<char*>(indices.data_ptr()), indices.nbytes());
    received_ = Described(indices, bookmark.epoch());
  }

  int64_t trial_size() override { return first_.facts.size(); }
  SampleRequest TrialRequest(int64_t begin, int64_t end) override {
    return RequestIn(first_, Positions(begin, end));
  }
  SampleRequest TrialRequestNear(const v1::Range& range) override {
    return RequestFor(Within(range, OrderOf(range).facts.size()));
  }

 private:
  struct Order {
    at::Tensor indices;
    v1::EpochFacts facts;

    bool IsOf(const v1::Range& range) const {
      return indices.defined() && facts.epoch() == range.epoch();
    }
  };

  uint64_t SeedOf(int64_t epoch) const {
    return DeriveSeed(source_.job.seed(), SeedUse::kOrder, {epoch});
  }

  Order Draw(int64_t epoch, int64_t steps_before) const {
    return Described(source_.data.Order({steps_before, epoch}, SeedOf(epoch)).contiguous(), epoch);
  }

  static Order Described(const at::Tensor& indices, int64_t epoch) {
    Order order = {indices};
    order.facts.set_epoch(epoch);
    order.facts.set_size(order.indices.numel());
    order.facts.set_order_checksum(Checksum(
        {static_cast<const char*>(order.indices.const_data_ptr()), order.indices.nbytes()}));
    return order;
  }

  const Order& OrderOf(const v1::Range& range) {
    if (received_.IsOf(range)) return received_;
    if (!current_.IsOf(range)) {
      restore_state_();
      current_ = Draw(range.epoch(), range.step() - range.batch_begin() / source_.job.batch_size());
    }
    return current_;
  }

  // A position past the end is never trained on, since FindNews then has news. A sample that comes
  // twice in an epoch gets two seeds.
  SampleRequest RequestIn(const Order& order, const v1::Range& range) const {
    SampleRequest request;
    for (int64_t position = range.begin(); position < range.end(); ++position) {
      source_.Add(order.indices.const_data_ptr<int64_t>()[position % order.facts.size()],
                  range.epoch(), position, request);
    }
    return request;
  }

  const Source source_;
  const std::function<void()> restore_state_;
  const Order first_;
  std::vector<int64_t> sizes_;
  Order current_;
  Order received_;
};

class StreamOrder final : public Sampler {
 public:
  explicit StreamOrder(const Source& source) : source_(source) {}

  v1::DatasetSpec Describe() override { return source_.Spec(); }

  SampleRequest RequestFor(const v1::Range& range) override {
    SampleRequest request = Request(range.epoch(), range.begin(), range.end());
    request.batch = source_.split == Split::kTrain
                        ? std::pair(range.batch_begin(), range.batch_end())
                        : std::pair(range.begin(), range.end());
    return request;
  }

  std::optional<v1::EpochFacts> FindNews(const v1::Range& range,
                                         const v1::StreamNotes& notes) override {
    if (source_.job.stream_shards() > 0) return std::nullopt;
    v1::EpochFacts facts;
    facts.set_epoch(range.epoch());
    facts.set_size(notes.size());
    if (!range.has_known()) return notes.has_size() ? std::optional(facts) : std::nullopt;
    const int64_t known = range.known().size();
    if (notes.has_size() ? notes.size() == known : range.batch_end() < known) return std::nullopt;
    throw InputError(absl::StrCat(
        "the training stream has ", notes.has_size() ? absl::StrCat(notes.size()) : "more",
        " samples in epoch ", range.epoch() + 1, ", but it had ", known,
        " on another device or before the job resumed.\nFix: give every worker the same files. To "
        "go on with other data, resume with --allow-change data"));
  }

  void Receive(const v1::Bookmark& bookmark) override { source_.data.AddBookmark(bookmark); }

  int64_t trial_size() override { return source_.data.HeadSize(source_.split); }
  SampleRequest TrialRequest(int64_t begin, int64_t end) override {
    // Its seeds tell these samples from those of any epoch.
    return Request(/*epoch=*/-1, begin, end);
  }
  SampleRequest TrialRequestNear(const v1::Range& range) override {
    return TrialRequest(0, std::min(SizeOf(range), trial_size()));
  }

 private:
  SampleRequest Request(int64_t epoch, int64_t begin, int64_t end) const {
    SampleRequest request{.split = source_.split};
    for (int64_t position = begin; position < end; ++position) {
      source_.Add(position, epoch, position, request);
    }
    return request;
  }

  const Source source_;
};

}  // namespace

std::unique_ptr<Sampler> MakeSampler(const v1::Job& job, DataSource& data, Split split,
                                     std::function<void()> restore_state) {
  const Source source = {job, data, split, data.Describe(split)};
  if (source.facts.is_stream) return std::make_unique<StreamOrder>(source);
  if (split == Split::kTrain && job.stream_shards() > 0) {
    throw InputError(
        "the job has stream_shards, but the task's training set is no IterableDataset, so each "
        "device reads only its own samples anyway; leave stream_shards out");
  }
  if (split == Split::kTrain && data.HasOrder()) {
    return std::make_unique<TaskOrder>(source, std::move(restore_state));
  }
  return std::make_unique<JobOrder>(source);
}

}  // namespace gradsum
