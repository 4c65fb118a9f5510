#include "server/checkpoint/snapshot_reading.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/layout/stored_tensors.h"

namespace gradsum {
namespace {

// Far beyond any optimizer's state, and far enough below 2^63 that offsets can't overflow.
constexpr double kMaxTaskBytes = 1e15;

// An index into Schema.parameters for each parameter's first name.
using ParameterIndex = std::map<std::string, int>;

template <typename... Pieces>
absl::Status Malformed(const Pieces&... pieces) {
  return absl::DataLossError(absl::StrCat("the snapshot doesn't fit the model: ", pieces...));
}

absl::Status Unexpected(const v1::TensorSpec& spec) {
  return Malformed("it has an unexpected tensor \"",
                   spec.names().empty() ? "" : Printable(spec.names(0)), "\" of ",
                   ShapeAndType(spec));
}

bool IsSame(const v1::TensorSpec& one, const v1::TensorSpec& other) {
  return one.dtype() == other.dtype() && std::ranges::equal(one.names(), other.names()) &&
         std::ranges::equal(one.shape(), other.shape());
}

bool IsTaskTensor(absl::string_view name) {
  return absl::ConsumePrefix(&name, kTaskTensorPrefix) && !name.empty() &&
         std::ranges::all_of(name, absl::ascii_isdigit);
}

bool IsStateOfAParameter(const v1::TensorSpec& spec, const v1::Schema& schema,
                         const ParameterIndex& parameters) {
  const std::string& name = spec.names(0);
  const size_t dot = name.rfind('.');
  const auto found = parameters.find(name.substr(0, dot));
  if (dot == std::string::npos || found == parameters.end()) return false;
  const v1::TensorSpec& parameter = schema.parameters(found->second);
  const v1::TensorSpec steps = StepCountOf(parameter);
  return IsSame(spec, name == steps.names(0) ? steps : ArrayOf(parameter, name.substr(dot + 1)));
}

absl::Status CheckOptimizer(const v1::Schema& schema, const ParameterIndex& parameters,
                            const v1::SnapshotHeader& header) {
  std::set<std::string> names;
  double task_bytes = 0;
  for (const v1::TensorSpec& spec : header.optimizer()) {
    if (spec.names_size() != 1 || !names.insert(spec.names(0)).second) return Unexpected(spec);
    if (!IsTaskTensor(spec.names(0))) {
      if (!IsStateOfAParameter(spec, schema, parameters)) return Unexpected(spec);
      continue;
    }
    // An empty tensor's strides must not overflow either.
    auto bytes = static_cast<double>(ElementBytes(spec.dtype()));
    for (const int64_t extent : spec.shape()) {
      if (extent < 0) return Unexpected(spec);
      bytes *= static_cast<double>(std::max<int64_t>(extent, 1));
    }
    task_bytes += bytes;
    if (bytes == 0 || task_bytes > kMaxTaskBytes) return Unexpected(spec);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SnapshotContents> CheckSnapshotHeader(const v1::Schema& schema,
                                                     const v1::SnapshotHeader& header) {
  if (header.untrained_hashes_size() != schema.untrained_size()) {
    return Malformed("it has hashes of ", header.untrained_hashes_size(),
                     " untrained tensors, not ", schema.untrained_size());
  }
  SnapshotContents contents;
  auto next = header.model().begin();
  for (int i = 0; i < schema.untrained_size() && next != header.model().end(); ++i) {
    if (!IsSame(*next, schema.untrained(i))) continue;
    contents.untrained.push_back(i);
    ++next;
  }

  ParameterIndex parameters;
  for (int i = 0; i < schema.parameters_size(); ++i) parameters[schema.parameters(i).names(0)] = i;
  ParameterIndex missing = parameters;
  for (; next != header.model().end(); ++next) {
    const auto found = next->names().empty() ? missing.end() : missing.find(next->names(0));
    if (found == missing.end()) return Unexpected(*next);
    const v1::TensorSpec& parameter = schema.parameters(found->second);
    if (!IsSame(*next, WeightsOf(parameter)) && !IsSame(*next, parameter)) return Unexpected(*next);
    contents.parameters.push_back({found->second, &*next});
    missing.erase(found);
  }
  if (!missing.empty()) return Malformed("it lacks \"", missing.begin()->first, "\"");
  GRADSUM_RETURN_IF_ERROR(CheckOptimizer(schema, parameters, header));
  return contents;
}

absl::Status ReadInPieces(
    SnapshotSource& snapshot, const v1::TensorSpec& spec,
    absl::FunctionRef<absl::Status(int64_t offset, absl::string_view bytes)> take) {
  const int64_t bytes = ByteCount(spec);
  std::vector<char> piece;
  for (int64_t offset = 0; offset < bytes; offset += std::ssize(piece)) {
    piece.resize(std::min<size_t>(bytes - offset, kSnapshotPartBytes));
    GRADSUM_RETURN_IF_ERROR(snapshot.Read(absl::MakeSpan(piece)));
    GRADSUM_RETURN_IF_ERROR(take(offset, {piece.data(), piece.size()}));
  }
  return absl::OkStatus();
}

}  // namespace gradsum
