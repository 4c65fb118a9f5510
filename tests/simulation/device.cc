#include "tests/simulation/device.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "common/config/consistency.h"
#include "common/protocol/shares.h"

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
  v1::TensorSpec& buffer = *description.mutable_schema()->add_untrained();
  buffer.add_names("steps");
  buffer.set_dtype(v1::DTYPE_U8);
  description.add_untrained_hashes(kHashOfStartingBuffer);
  if (kind == Problem::Table::kNone) return description;
  v1::Table& table = *description.mutable_schema()->add_tables();
  table.set_remote(kind == Problem::Table::kRemote);
  table.mutable_tensor()->add_names("table");
  table.mutable_tensor()->add_shape(kRows);
  table.mutable_tensor()->add_shape(1);
  table.mutable_tensor()->set_dtype(v1::DTYPE_F32);
  return description;
}

}  // namespace

void Device::OfferActions() {
  if (stage_ == Stage::kComputing) return schedule_.Offer(speed_, [this] { Backward(); });
  if (orders.empty()) return;
  schedule_.Offer(speed_, [this] { Obey(schedule_.Deliver(orders, /*may_repeat=*/false)); });
}

void Device::Obey(const v1::DeviceOrder& order) {
  if (order.has_snapshot_request() && stage_ != Stage::kFetching) {
    Require(stage_ == Stage::kIdle, "a snapshot is made between steps");
    return updater_.Save(order.snapshot_request());
  }
  if (updater_.has_failed()) return;
  if (order.has_snapshot_part()) return updater_.Load(order.snapshot_part());
  if (order.has_commit()) {
    return updater_.Commit(order.commit(), order.commit().keeps_gradient() ? outgoing : staged_);
  }
  v1::DeviceEvent answer;
  if (order.has_load()) {
    rank_ = order.load().rank();
    *answer.mutable_loaded()->mutable_description() = Describe(problem_.table);
  }
  if (order.has_setup()) answer.mutable_done();
  if (answer.kind_case() != v1::DeviceEvent::KIND_NOT_SET) return send_(answer);
  if (order.has_upload()) return Upload();
  if (order.has_work()) return Begin(order.work());
  if (order.has_begin_round() || order.has_local_update() || order.has_end_round()) {
    return TakePartInRound(order);
  }
  if (order.has_state()) replica_.buffer = order.state().pieces(0).data().at(0);
  if (order.has_changed_rows()) {
    const char* value = order.changed_rows().values().data();
    for (const int64_t row : order.changed_rows().ids()) {
      std::memcpy(&replica_.weights[kDense + row], value, sizeof(float));
      value += sizeof(float);
    }
  }
  if (stage_ == Stage::kFetching && order.has_rows()) {
    std::memcpy(&replica_.weights[kDense], order.rows().values().data(), kRows * sizeof(float));
    Forward();
    orders.insert(orders.begin(), unread_.begin(), unread_.end());
    unread_.clear();
  } else if (stage_ == Stage::kFetching) {
    unread_.push_back(order);
  } else if (stage_ == Stage::kExchanging && order.has_counts()) {
    const int64_t step = work_.assignment().step();
    Require(HasLocalSteps(problem_.job) || order.counts().values().at("loss") ==
                                               Mask(problem_.Begin(step), problem_.End(step)),
            "the counts cover each sample of the batch once");
    stage_ = Stage::kComputing;
  } else if (stage_ == Stage::kExchanging && order.has_drop()) {
    schedule_.Note("drops");
    Redo(v1::Redo::CAUSE_RETRY);
  }
}

void Device::Upload() {
  Require(replica_.weights == kStartingWeights && replica_.buffer == 0,
          "a worker that has trained doesn't upload");
  outgoing = rank_ == 0 ? replica_.weights : Weights();
  if (!problem_.on_devices()) SendBucket();
  v1::DeviceEvent event;
  for (int block = kDense; rank_ == 0 && block < problem_.parts(); ++block) {
    event.mutable_row_block()->set_number(block);
    event.mutable_row_block()->set_values(&replica_.weights[block], sizeof(float));
    send_(event);
  }
  event.mutable_piece()->set_data(&replica_.buffer, 1);
  if (rank_ == 0 && !problem_.on_devices()) send_(event);
  event.mutable_report();
  send_(event);
}

void Device::Begin(const v1::DeviceWork& work) {
  Require(stage_ == Stage::kIdle, "a device has one assignment at a time");
  work_ = work;
  if (work.load_weights()) std::copy_n(staged_.begin(), kDense, replica_.weights.begin());
  if (problem_.table != Problem::Table::kRemote) return Forward();
  stage_ = Stage::kFetching;
  v1::DeviceEvent event;
  for (int row = 0; row < kRows; ++row) event.mutable_wanted_rows()->add_ids(row);
  send_(event);
}

// Local steps leave the weights alone, and a round's change is the sum of its gradients. So the
// result doesn't depend on the shares.
void Device::TakePartInRound(const v1::DeviceOrder& order) {
  Require(stage_ == Stage::kIdle, "the optimizer runs between steps");
  if (order.has_begin_round()) {
    std::copy_n(staged_.begin(), kDense, replica_.weights.begin());
    sum_of_round_ = {};
    return;
  }
  if (order.has_local_update()) {
    for (int i = 0; i < kDense; ++i) sum_of_round_[i] += outgoing[i];
  } else {
    outgoing = sum_of_round_;
    SendBucket();
  }
  v1::DeviceEvent event;
  event.mutable_report()->set_grad_norm(1);
  send_(event);
}

void Device::Forward() {
  const v1::Assignment& assignment = work_.assignment();
  const v1::DeviceShare& share = assignment.devices(0);
  const int64_t samples = SizeOf(share.range());
  if (problem_.on_devices()) {
    replica_.Check(problem_, assignment.step(), assignment.evaluate());
    stage_ = Stage::kIdle;
    if (updater_.Fails(Problem::Flaw::kFailsInStep)) return;
  } else if (problem_.job.consistency().max_staleness() == 0 && samples > 0) {
    is_torn_ = !std::equal(replica_.weights.begin(), replica_.weights.begin() + kDense,
                           problem_.in_order.at(assignment.step()).begin());
    Require(!work_.changes_ahead().empty() || replica_.buffer == assignment.step(),
            "buffers commit with their step");
  }
  const int64_t pass = std::min(samples, share.pass_size() > 0 ? share.pass_size() : kSamples);
  if (pass > memory_) {
    schedule_.Note("full devices");
    return Redo(v1::Redo::CAUSE_OUT_OF_MEMORY, pass);
  }
  stage_ = Stage::kComputing;
  if (assignment.evaluate() || work_.alone() || samples == 0) return;
  stage_ = Stage::kExchanging;
  v1::DeviceEvent event;
  event.mutable_counts()->set_attempt(assignment.attempt());
  (*event.mutable_counts()->mutable_values())["loss"] =
      Mask(share.range().begin(), share.range().end());
  send_(event);
}

void Device::Backward() {
  stage_ = Stage::kIdle;
  const v1::Assignment& assignment = work_.assignment();
  const v1::Range& range = assignment.devices(0).range();
  outgoing = {};
  for (int64_t position = range.begin(); position < range.end(); ++position) {
    problem_.AddGradient(replica_.weights, range.epoch(), position, outgoing);
  }
  v1::DeviceEvent event;
  if (!assignment.evaluate()) {
    if (!assignment.keeps_gradient()) SendBucket();
    for (int row = 0; row < kRows; ++row) {
      if (outgoing[kDense + row] == 0) continue;
      v1::Rows& rows = *event.mutable_row_gradients()->add_tables();
      rows.add_ids(row);
      rows.set_values(&outgoing[kDense + row], sizeof(float));
    }
    if (event.has_row_gradients()) send_(event);
  }

  v1::Report& report = *event.mutable_report();
  if (SizeOf(range) == 0) return send_(event);
  report.set_samples(SizeOf(range));
  report.set_lr_factor(1);
  if (assignment.keeps_gradient()) {
    report.set_grad_norm(
        std::sqrt(std::inner_product(outgoing.begin(), outgoing.end(), outgoing.begin(), 0.0)));
  }
  v1::Term& seen = *report.add_metrics();
  seen.set_name("seen");
  seen.set_is_sum(true);
  // A worker that the job has left behind may pull chunks of several steps. That must never commit.
  seen.set_total(is_torn_ ? -1 : Mask(range.begin(), range.end()));
  if (assignment.evaluate()) {
    v1::Term& sum = *report.add_metrics();
    sum.set_name("weights");
    sum.set_count(1);
    sum.set_total(SumOf(replica_.weights));
  } else {
    report.add_changes()->set_data(std::string(1, static_cast<char>(assignment.step() + 1)));
  }
  send_(event);
}

void Device::SendBucket() {
  v1::DeviceEvent event;
  event.mutable_bucket()->set_used("\1");
  event.mutable_bucket()->set_lr_factor(1);
  send_(event);
}

void Device::Redo(v1::Redo::Cause cause, int64_t samples) {
  stage_ = Stage::kIdle;
  v1::DeviceEvent event;
  event.mutable_redo()->set_cause(cause);
  event.mutable_redo()->set_samples(samples);
  event.mutable_redo()->set_evaluate(work_.assignment().evaluate());
  send_(event);
}

}  // namespace gradsum::simulation
