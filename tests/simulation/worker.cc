#include "tests/simulation/worker.h"

#include "common/step/protocol.h"
#include "common/step/shares.h"

namespace gradsum::simulation {
namespace {

v1::Description Describe() {
  v1::Description description;
  description.mutable_train()->set_size(kSamples);
  description.mutable_eval()->set_size(kEvalSamples);
  v1::TensorSpec& weights = *description.mutable_schema()->add_parameters();
  weights.add_names("weights");
  weights.add_shape(kWeights);
  weights.set_dtype(v1::DTYPE_F32);
  v1::TensorSpec& buffer = *description.mutable_schema()->add_kept();
  buffer.add_names("steps");
  buffer.set_dtype(v1::DTYPE_U8);
  description.mutable_schema()->set_buffers(1);
  return description;
}

v1::Range Covered(const v1::Assignment& assignment) {
  v1::Range range = assignment.devices(0).range();
  for (const v1::DeviceShare& device : assignment.devices()) range.set_end(device.range().end());
  return range;
}

}  // namespace

Worker::Worker(Schedule& schedule, FindShard find_shard)
    : schedule_(schedule), find_shard_(std::move(find_shard)) {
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
    if (!dead && !lane.pulls.empty() &&
        lane.shard->IsDecided(lane.pulls.front(), lane.next_chunk)) {
      schedule_.Offer(lane.speed, [this, &lane] { PullOneChunk(lane); });
    }
  }
  if (dead) return;
  if (stage_ != Stage::kStaging && !inbox.empty()) {
    schedule_.Offer(speed_, [this] { Obey(schedule_.Deliver(inbox, /*may_repeat=*/false)); });
  } else if (stage_ == Stage::kStaging && (loaded_ == assignment_.base() ||
                                           pulls_[assignment_.base()].answers == lanes_.size())) {
    schedule_.Offer(speed_, [this] { Forward(); });
  }
}

void Worker::Obey(const v1::WorkResponse& order) {
  if (order.has_job()) {
    *outbox.emplace_back().mutable_loaded() = Describe();
  } else if (order.has_setup()) {
    for (const v1::Endpoint& endpoint : order.setup().shards()) {
      const std::shared_ptr<Shard> shard = find_shard_(endpoint);
      if (shard->index() >= kWeights) continue;
      lanes_.push_back(
          {.shard = shard, .speed = schedule_.AnySpeed(), .next_chunk = shard->index()});
    }
    outbox.emplace_back().mutable_done();
  } else if (order.has_upload()) {
    v1::PushHeader header;
    header.set_attempt(order.upload().attempt());
    header.set_shares(1);
    PushAll(header, weights_);
    outbox.emplace_back().mutable_piece()->set_data(&buffer_, 1);
    outbox.emplace_back().mutable_report()->set_attempt(header.attempt());
  } else if (order.has_piece()) {
    buffer_ = order.piece().data().at(0);
  } else if (order.has_assignment()) {
    Require(stage_ == Stage::kIdle, "a worker has one assignment at a time");
    assignment_ = order.assignment();
    stage_ = Stage::kStaging;
    if (loaded_ != assignment_.base() && pulling_ != assignment_.base()) Pull(assignment_.base());
  } else if (order.has_exchange() && stage_ == Stage::kExchanging) {
    const int64_t step = assignment_.step();
    Require(order.exchange().counts().at("loss") == Mask(BatchBegin(step), BatchEnd(step)),
            "the counts cover each sample of the batch once");
    Backward();
  } else if (order.has_drop()) {
    stage_ = Stage::kIdle;
  }
}

void Worker::Forward() {
  stage_ = Stage::kIdle;
  if (loaded_ != assignment_.base()) {
    if (!pulls_[assignment_.base()].whole) return schedule_.Note("superseded pulls");
    weights_ = staged_;
    loaded_ = assignment_.base();
  }
  static const std::vector<Weights> expected = TrainOnOneDevice();
  Require(weights_ == expected.at(assignment_.step()), "a version's chunks are all of one step");
  Require(buffer_ == assignment_.step(), "buffers commit with their step");
  if (!assignment_.evaluate()) Pull(assignment_.attempt());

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
  if (assignment_.evaluate() || assignment_.shares() == 1) return Backward();
  stage_ = Stage::kExchanging;
  const v1::Range range = Covered(assignment_);
  v1::Exchange& exchange = *outbox.emplace_back().mutable_exchange();
  exchange.set_attempt(assignment_.attempt());
  (*exchange.mutable_counts())["loss"] = Mask(range.begin(), range.end());
}

void Worker::Backward() {
  stage_ = Stage::kIdle;
  const v1::Range range = Covered(assignment_);
  v1::Report& report = *outbox.emplace_back().mutable_report();
  report.set_attempt(assignment_.attempt());
  report.set_samples(SizeOf(range));
  v1::Term& seen = *report.add_metrics();
  seen.set_name("seen");
  seen.set_is_sum(true);
  seen.set_total(Mask(range.begin(), range.end()));
  if (assignment_.evaluate()) return;

  report.add_buffers()->set_data(std::string(1, static_cast<char>(buffer_ + 1)));
  Weights gradient = {};
  for (int64_t position = range.begin(); position < range.end(); ++position) {
    AddGradient(weights_, range.epoch(), position, gradient);
  }
  v1::PushHeader header;
  header.set_attempt(assignment_.attempt());
  header.set_base(assignment_.base());
  header.set_rank(assignment_.rank());
  header.set_shares(assignment_.shares());
  PushAll(header, gradient);
}

void Worker::PushAll(v1::PushHeader header, const Weights& values) {
  header.set_lr_factor(1);
  header.set_used("\1");
  for (int chunk = 0; chunk < kWeights; ++chunk) {
    header.set_chunk(chunk);
    lanes_[chunk % lanes_.size()].pushes.push_back({header, values[chunk]});
  }
}

void Worker::Pull(uint64_t version) {
  pulling_ = version;
  pulls_.erase(version);
  for (Lane& lane : lanes_) lane.pulls.push_back(version);
}

void Worker::PullOneChunk(Lane& lane) {
  const uint64_t version = lane.pulls.front();
  const auto slot = lane.shard->AwaitChunk(version, lane.next_chunk, [] { return true; });
  if (slot) {
    std::memcpy(&staged_[lane.next_chunk], lane.shard->Weights(*slot, lane.next_chunk).data(),
                sizeof(float));
  }
  lane.next_chunk += lane.shard->layout().shards();
  if (slot && lane.next_chunk < kWeights) return;
  pulls_[version].whole = pulls_[version].whole && slot.has_value();
  ++pulls_[version].answers;
  lane.pulls.pop_front();
  lane.next_chunk = lane.shard->index();
}

}  // namespace gradsum::simulation
