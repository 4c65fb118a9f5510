#include "tests/simulation/worker.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "common/job/consistency.h"
#include "common/step/protocol.h"
#include "common/step/shares.h"

namespace gradsum::simulation {
namespace {

v1::Description Describe(Problem::Table kind) {
  v1::Description description;
  description.mutable_train()->set_size(kSamples);
  description.mutable_eval()->set_size(kEvalSamples);
  v1::TensorSpec& weights = *description.mutable_schema()->add_parameters();
  weights.add_names("weights");
  weights.add_shape(kDense);
  weights.set_dtype(v1::DTYPE_F32);
  v1::TensorSpec& buffer = *description.mutable_schema()->add_kept();
  buffer.add_names("steps");
  buffer.set_dtype(v1::DTYPE_U8);
  if (kind == Problem::Table::kNone) return description;
  v1::Table& table = *description.mutable_schema()->add_tables();
  table.set_remote(kind == Problem::Table::kRemote);
  table.mutable_tensor()->add_names("table");
  table.mutable_tensor()->add_shape(kRows);
  table.mutable_tensor()->add_shape(1);
  table.mutable_tensor()->set_dtype(v1::DTYPE_F32);
  return description;
}

// Of an assignment or a local step.
template <typename Work>
v1::Range Covered(const Work& work) {
  v1::Range range = work.devices(0).range();
  for (const v1::DeviceShare& device : work.devices()) range.set_end(device.range().end());
  return range;
}

void NoteSeen(const v1::Range& range, v1::Report& report) {
  report.set_samples(SizeOf(range));
  v1::Term& seen = *report.add_metrics();
  seen.set_name("seen");
  seen.set_is_sum(true);
  seen.set_total(Mask(range.begin(), range.end()));
}

}  // namespace

Worker::Worker(const Problem& problem, Schedule& schedule, FindShard find_shard)
    : problem_(problem), schedule_(schedule), find_shard_(std::move(find_shard)) {
  v1::WorkerHello& hello = *outbox.emplace_back().mutable_hello();
  hello.set_protocol(kProtocolVersion);
  for (int left = schedule_.Below(3); left >= 0; --left) hello.add_devices("cpu");
}

void Worker::OfferActions() {
  for (Lane& lane : lanes_) {
    if (!lane.pushes.empty()) {
      schedule_.Offer(lane.speed, [this, &lane] {
        const Push push = schedule_.Deliver(lane.pushes, /*may_repeat=*/true);
        Require(lane.shard->Push(push.header, BytesOf({&push.value, 1})));
      });
    }
    if (!lane.row_pushes.empty()) {
      schedule_.Offer(lane.speed, [this, &lane] {
        Require(lane.shard->ServeRows(schedule_.Deliver(lane.row_pushes, true)).status());
      });
    }
    if (!dead && lane.rows_wanted) schedule_.Offer(lane.speed, [this, &lane] { GetRows(lane); });
    if (!dead && !lane.pulls.empty() &&
        lane.shard->IsDecided(lane.pulls.front(), lane.next_chunk)) {
      schedule_.Offer(lane.speed, [this, &lane] { PullOneChunk(lane); });
    }
  }
  if (dead) return;
  if (stage_ != Stage::kStaging && !inbox.empty()) {
    schedule_.Offer(speed_, [this] { Obey(schedule_.Deliver(inbox, /*may_repeat=*/false)); });
  } else if (stage_ == Stage::kStaging && IsStaged()) {
    schedule_.Offer(speed_, [this] { Forward(); });
  }
  if (stage_ == Stage::kComputing) schedule_.Offer(speed_, [this] { Backward(); });
}

bool Worker::IsStaged() {
  return std::ranges::none_of(lanes_, &Lane::rows_wanted) &&
         (loaded_ == assignment_.base() ||
          pulls_[assignment_.base()].answers == std::min<size_t>(lanes_.size(), kDense));
}

void Worker::Obey(const v1::WorkResponse& order) {
  if (order.has_job()) {
    *outbox.emplace_back().mutable_loaded() = Describe(problem_.table);
  } else if (order.has_setup()) {
    for (const v1::Endpoint& endpoint : order.setup().shards()) {
      const std::shared_ptr<Shard> shard = find_shard_(endpoint);
      if (shard->index() >= problem_.parts()) continue;
      lanes_.push_back(
          {.shard = shard, .speed = schedule_.AnySpeed(), .next_chunk = shard->index()});
    }
    outbox.emplace_back().mutable_done();
  } else if (order.has_upload()) {
    v1::PushHeader header;
    header.set_attempt(order.upload().attempt());
    header.set_shares(1);
    PushAll(header, weights_);
    UploadRows(header.attempt());
    PushRows(header, {});
    outbox.emplace_back().mutable_piece()->set_data(&buffer_, 1);
    outbox.emplace_back().mutable_report()->set_attempt(header.attempt());
  } else if (order.has_piece()) {
    buffer_ = order.piece().data().at(0);
  } else if (order.has_assignment()) {
    Begin(order.assignment());
  } else if (order.has_exchange() && stage_ == Stage::kExchanging) {
    const int64_t step = assignment_.step();
    Require(order.exchange().counts().at("loss") == Mask(problem_.Begin(step), problem_.End(step)),
            "the counts cover each sample of the batch once");
    Backward();
  } else if (order.has_drop() && stage_ != Stage::kIdle) {
    schedule_.Note("drops");
    GiveUp();
  }
}

void Worker::Begin(const v1::Assignment& assignment) {
  Require(stage_ == Stage::kIdle, "a worker has one assignment at a time");
  assignment_ = assignment;
  stage_ = Stage::kStaging;
  if (loaded_ != assignment.base() && pulling_ != assignment.base()) Pull(assignment.base());
  for (Lane& lane : lanes_) lane.rows_wanted = lane.shard->layout().HasRowsOn(lane.shard->index());
}

void Worker::GiveUp() {
  stage_ = Stage::kIdle;
  if (IsAsync(problem_.job)) {
    outbox.emplace_back().mutable_redo()->set_attempt(assignment_.attempt());
  }
}

void Worker::Forward() {
  stage_ = Stage::kIdle;
  if (loaded_ != assignment_.base()) {
    if (!pulls_[assignment_.base()].whole) {
      schedule_.Note("superseded pulls");
      return GiveUp();
    }
    std::copy_n(staged_.begin(), kDense, weights_.begin());
    loaded_ = assignment_.base();
  }
  if (problem_.job.consistency().max_staleness() == 0) {
    Require(std::equal(weights_.begin(), weights_.begin() + kDense,
                       in_order_.at(assignment_.step()).begin()),
            "a version's chunks are all of one step");
    Require(buffer_ == assignment_.step(), "buffers commit with their step");
  }
  if (!assignment_.evaluate() && !IsAsync(problem_.job)) Pull(assignment_.attempt());

  for (int i = 0; i < assignment_.devices_size(); ++i) {
    const v1::DeviceShare& share = assignment_.devices(i);
    const int64_t pass =
        std::min(SizeOf(share.range()), share.pass_size() > 0 ? share.pass_size() : kSamples);
    if (pass <= memory_) continue;
    schedule_.Note("full devices");
    v1::Redo& redo = *outbox.emplace_back().mutable_redo();
    redo.set_attempt(assignment_.attempt());
    redo.set_cause(v1::Redo::CAUSE_OUT_OF_MEMORY);
    redo.set_device(i);
    redo.set_samples(pass);
    redo.set_evaluate(assignment_.evaluate());
    return;
  }
  if (assignment_.evaluate() || assignment_.shares() == 1 || IsLocal(problem_.job)) {
    stage_ = Stage::kComputing;
    return;
  }
  stage_ = Stage::kExchanging;
  const v1::Range range = Covered(assignment_);
  v1::Exchange& exchange = *outbox.emplace_back().mutable_exchange();
  exchange.set_attempt(assignment_.attempt());
  (*exchange.mutable_counts())["loss"] = Mask(range.begin(), range.end());
}

void Worker::Backward() {
  stage_ = Stage::kIdle;
  v1::Report& report = *outbox.emplace_back().mutable_report();
  report.set_attempt(assignment_.attempt());
  std::vector<v1::Range> ranges;
  if (assignment_.local_steps().empty()) {
    NoteSeen(ranges.emplace_back(Covered(assignment_)), report);
  }
  int64_t in_round = 0;
  for (int64_t batch = assignment_.step(); const v1::LocalStep& step : assignment_.local_steps()) {
    NoteSeen(ranges.emplace_back(Covered(step)), *report.add_local_steps());
    Require(SizeOf(ranges.back()) != 1, "no worker's BatchNorm is left with one sample");
    report.set_samples(report.samples() + SizeOf(ranges.back()));
    in_round += problem_.End(batch) - problem_.Begin(batch);
    ++batch;
  }
  Require(in_round == 0 || assignment_.part_of_round() == static_cast<double>(report.samples()) /
                                                              static_cast<double>(in_round),
          "a worker's change is weighted by its samples");
  if (assignment_.evaluate()) {
    v1::Term& sum = *report.add_metrics();
    sum.set_name("weights");
    sum.set_count(1);
    sum.set_total(std::accumulate(weights_.begin(), weights_.end(), 0.0));
    return;
  }

  report.add_changes()->set_data(std::string(1, static_cast<char>(buffer_ + ranges.size())));
  // In a round too it is a sum over samples, so that it doesn't depend on the shares.
  Weights gradient = {};
  for (const v1::Range& range : ranges) {
    for (int64_t position = range.begin(); position < range.end(); ++position) {
      problem_.AddGradient(weights_, range.epoch(), position, gradient);
    }
  }
  v1::PushHeader header;
  header.set_attempt(assignment_.attempt());
  header.set_base(assignment_.base());
  header.set_rank(assignment_.rank());
  header.set_shares(assignment_.shares());
  PushAll(header, gradient);
  header.set_lr_factor(1);
  PushRows(header, gradient);
}

void Worker::PushAll(v1::PushHeader header, const Weights& values) {
  header.set_lr_factor(1);
  header.set_used("\1");
  for (int chunk = 0; chunk < kDense; ++chunk) {
    header.set_chunk(chunk);
    lanes_[chunk % lanes_.size()].pushes.push_back({header, values[chunk]});
  }
}

void Worker::Pull(uint64_t version) {
  pulling_ = version;
  pulls_.erase(version);
  for (Lane& lane : lanes_) {
    if (lane.shard->index() < kDense) lane.pulls.push_back(version);
  }
}

void Worker::PullOneChunk(Lane& lane) {
  const uint64_t version = lane.pulls.front();
  const std::optional<Bytes> chunk = lane.shard->AwaitChunk(
      version, lane.next_chunk, v1::PullRequest::FORM_REPLICA, [] { return true; });
  if (chunk) std::memcpy(&staged_[lane.next_chunk], chunk->data(), sizeof(float));
  lane.next_chunk += lane.shard->layout().shards();
  if (chunk && lane.next_chunk < kDense) return;
  pulls_[version].whole = pulls_[version].whole && chunk.has_value();
  ++pulls_[version].answers;
  lane.pulls.pop_front();
  lane.next_chunk = lane.shard->index();
}

}  // namespace gradsum::simulation
