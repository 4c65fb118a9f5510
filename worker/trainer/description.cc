#include "worker/trainer/description.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>

#include <ATen/ops/arange.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <xxhash.h>

#include "common/base/checksum.h"
#include "common/base/input_error.h"
#include "common/layout/tensor_spec.h"
#include "common/protocol/agreement.h"
#include "common/tensor/guard.h"

namespace gradsum {
namespace {

constexpr int64_t kSamples = 16;
constexpr int kMostFields = 64;

void Add(const at::Tensor& tensor, int64_t index, v1::FieldDigest& digest) {
  std::string exact = absl::StrCat(digest.checksum(), index, absl::StrJoin(tensor.sizes(), ","));
  const at::Tensor flat = tensor.detach().cpu().reshape({-1});
  if (flat.is_floating_point()) {
    // asinh keeps a column of huge numbers, such as times, from hiding the others.
    const at::Tensor values = flat.to(at::kDouble).asinh().nan_to_num(1, 2, 3);
    // Weights with no pattern that a shift or a swap of values would keep.
    const at::Tensor weights = at::arange(values.numel(), values.options())
                                   .add_(static_cast<double>(index % 9973) + 0.5)
                                   .square_()
                                   .sin_();
    digest.set_projection(digest.projection() + values.dot(weights).item<double>());
    digest.set_norm(std::hypot(digest.norm(), values.norm().item<double>()));
  } else {
    const at::Tensor dense = flat.contiguous();
    exact.append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  }
  digest.set_checksum(Checksum(exact));
}

// A sample that can't be read is for training to report. It shows in the fields' names, since what
// is left can be compared only with a digest that lacks the same samples.
std::map<std::string, v1::FieldDigest> DigestSamples(Workload& workload, Split split,
                                                     int64_t size) {
  std::map<std::string, v1::FieldDigest> digests;
  std::string unreadable;
  const int64_t samples = std::min(size, kSamples);
  for (int64_t i = 0; i < samples; ++i) {
    const int64_t index = i * (size - 1) / std::max<int64_t>(samples - 1, 1);
    const absl::Status status = Guard([&] {
      for (const auto& [name, tensor] : workload.data().ReadSample(split, index, /*seed=*/i)) {
        Add(tensor, index, digests[name]);
      }
    });
    if (!status.ok()) absl::StrAppend(&unreadable, " (leaving out sample ", index, ")");
  }
  for (auto& [name, digest] : digests) digest.set_name(name + unreadable);
  return digests;
}

// The size of a data set, with its fingerprint or else a digest of a few samples.
v1::DatasetSpec DescribeData(TaskRunner& runner, Split split) {
  Workload& workload = runner.workload();
  v1::DatasetSpec spec = runner.sampler(split).Describe();
  if (spec.fingerprint() != 0) return spec;
  // How many of a stream's samples are at hand depends on the job, which may change.
  const int64_t size =
      spec.is_stream() ? std::min(runner.sampler(split).trial_size(), kSamples) : spec.size();
  auto again = DigestSamples(workload, split, size);
  for (const auto& [name, digest] : DigestSamples(workload, split, size)) {
    // A field may depend on a random generator that gradsum doesn't seed.
    const bool repeats = digest.SerializeAsString() == again[name].SerializeAsString();
    if (repeats && spec.fields_size() < kMostFields) *spec.add_fields() = digest;
  }
  return spec;
}

std::string WhyOnDevices(TaskRunner& runner, const TaskStudy& study) {
  const TaskUpdate::Traits& traits = runner.update_traits();
  const v1::Schema& schema = runner.replica().schema();
  for (const v1::Table& table : schema.tables()) {
    if (!traits.has_before_update || table.frozen()) continue;
    throw InputError("the task has before_update, but the gradient of \"" +
                     table.tensor().names(0) +
                     "\" goes to the shards, where the hook can't see it.\nFix: to clip, set "
                     "clip_grad_norm in the job instead. Or use an nn.Embedding with sparse=False");
  }
  if (!traits.first_member.empty()) return "the task has " + traits.first_member;
  for (const v1::TensorSpec& spec : schema.parameters()) {
    if (ElementBytes(spec.dtype()) <= 4) continue;
    return absl::StrCat("the parameter \"", spec.names(0), "\" is ",
                        spec.dtype() == v1::DTYPE_F64 ? "float64" : "complex");
  }
  if (study.changed_parameter().empty()) return "";
  return "the step changes the trained parameter \"" + study.changed_parameter() + "\"";
}

}  // namespace

v1::Description DescribeTask(TaskRunner& runner, TaskStudy& study) {
  Workload& workload = runner.workload();
  v1::Description description;
  *description.mutable_train() = DescribeData(runner, Split::kTrain);
  *description.mutable_eval() = DescribeData(runner, Split::kEval);
  description.set_source_hash(workload.SourceHash());
  const Replica& replica = runner.replica();
  for (const at::Tensor& untrained : replica.untrained()) {
    const std::string bytes = BytesOf(untrained);
    description.add_untrained_hashes(XXH3_64bits(bytes.data(), bytes.size()));
  }

  const std::vector<int> order = study.TryTraining();
  study.TryEvaluation();
  description.set_evaluates_whole_batches(study.evaluates_whole_batches());
  description.set_gathers(study.gathers());
  description.set_needs_devices(WhyOnDevices(runner, study));
  description.set_has_own_optimizer(runner.update_traits().has_optimizers);
  // After the trials, which may have imported more.
  for (const Workload::SourceFile& file : workload.Sources()) {
    v1::Source& source = *description.add_sources();
    source.set_module(file.module);
    source.set_path(file.path);
    source.set_checksum(SourceChecksum(file.text));
  }
  v1::Schema& schema = *description.mutable_schema() = replica.schema();
  schema.clear_parameters();
  for (const int i : order) *schema.add_parameters() = replica.schema().parameters(i);
  return description;
}

}  // namespace gradsum
