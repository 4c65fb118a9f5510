#include "common/protocol/limits.h"

#include <set>
#include <string>

#include "common/base/status.h"
#include "gradsum/v1/coordinator.pb.h"

namespace gradsum {
namespace {

absl::Status CheckCount(int64_t count, int64_t most, const char* what) {
  if (count >= 0 && count <= most) return absl::OkStatus();
  return BadInput("it sent ", count, " ", what, ", but the limit is ", most);
}

absl::Status CheckName(const std::string& name) {
  return CheckCount(std::ssize(name), kMaxNameBytes, "bytes in one name");
}

absl::Status Check(const v1::WorkerHello& hello) {
  GRADSUM_RETURN_IF_ERROR(CheckCount(hello.devices_size(), kMaxDevices, "devices"));
  for (const std::string& device : hello.devices()) GRADSUM_RETURN_IF_ERROR(CheckName(device));
  GRADSUM_RETURN_IF_ERROR(CheckCount(hello.max_samples(), kMaxSamples, "as --max-samples"));
  return CheckName(hello.host());
}

// Adds the tensor's names to `names`, which holds the names of the earlier tensors.
absl::Status Check(const v1::TensorSpec& spec, std::set<absl::string_view>& names) {
  GRADSUM_RETURN_IF_ERROR(CheckCount(spec.shape_size(), kMaxDimensions, "dimensions"));
  if (spec.names().empty()) return BadInput("it sent a tensor with no name");
  for (const std::string& name : spec.names()) {
    GRADSUM_RETURN_IF_ERROR(CheckName(name));
    if (!names.insert(name).second) return BadInput("it sent the name \"", name, "\" twice");
    GRADSUM_RETURN_IF_ERROR(CheckCount(std::ssize(names), kMaxTensors, "tensors"));
  }
  return absl::OkStatus();
}

absl::Status Check(const v1::Description& description) {
  const v1::Schema& schema = description.schema();
  GRADSUM_RETURN_IF_ERROR(CheckCount(description.train().size(), kMaxSamples, "samples"));
  GRADSUM_RETURN_IF_ERROR(CheckCount(description.eval().size(), kMaxSamples, "samples"));
  for (const v1::DatasetSpec* data : {&description.train(), &description.eval()}) {
    GRADSUM_RETURN_IF_ERROR(CheckCount(data->fields_size(), kMaxTerms, "fields"));
    GRADSUM_RETURN_IF_ERROR(CheckCount(data->epoch_sizes_size(), kMaxTerms, "epochs"));
    for (const int64_t size : data->epoch_sizes()) {
      GRADSUM_RETURN_IF_ERROR(CheckCount(size, kMaxSamples, "samples"));
    }
  }
  std::set<absl::string_view> names;
  for (const auto* specs : {&schema.parameters(), &schema.untrained()}) {
    for (const v1::TensorSpec& spec : *specs) GRADSUM_RETURN_IF_ERROR(Check(spec, names));
  }
  for (const v1::Table& table : schema.tables()) {
    GRADSUM_RETURN_IF_ERROR(Check(table.tensor(), names));
  }
  return absl::OkStatus();
}

absl::Status Check(const v1::Counts& counts) {
  GRADSUM_RETURN_IF_ERROR(CheckCount(std::ssize(counts.values()), kMaxTerms, "losses"));
  for (const auto& [name, count] : counts.values()) GRADSUM_RETURN_IF_ERROR(CheckName(name));
  return absl::OkStatus();
}

absl::Status Check(const v1::Report& report) {
  for (const auto* terms : {&report.losses(), &report.metrics()}) {
    GRADSUM_RETURN_IF_ERROR(CheckCount(terms->size(), kMaxTerms, "losses or metrics"));
    for (const v1::Term& term : *terms) GRADSUM_RETURN_IF_ERROR(CheckName(term.name()));
  }
  GRADSUM_RETURN_IF_ERROR(CheckCount(std::ssize(report.divisors()), kMaxTerms, "divisors"));
  for (const v1::StateChange& change : report.changes()) {
    GRADSUM_RETURN_IF_ERROR(CheckName(change.attribute()));
  }
  for (const v1::Report& step : report.local_steps()) GRADSUM_RETURN_IF_ERROR(Check(step));
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckLimits(const v1::WorkRequest& request) {
  if (request.has_hello()) return Check(request.hello());
  if (request.has_loaded()) return Check(request.loaded());
  if (request.has_counts()) return Check(request.counts());
  if (request.has_wait()) return CheckName(request.wait().label());
  if (request.has_report()) return Check(request.report());
  if (request.has_progress()) return CheckName(request.progress().text());
  GRADSUM_RETURN_IF_ERROR(CheckName(request.redo().epoch().order_checksum()));
  GRADSUM_RETURN_IF_ERROR(CheckCount(request.redo().epoch().size(), kMaxSamples, "samples"));
  return CheckCount(request.redo().samples(), kMaxSamples, "samples");
}

}  // namespace gradsum
