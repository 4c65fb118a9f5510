#include "common/step/agreement.h"

#include <map>
#include <string>

#include <absl/strings/str_join.h>

#include "common/base/status.h"
#include "common/layout/tensor_spec.h"
#include "common/step/protocol.h"

namespace gradsum {
namespace {

// Each tensor, by its names, in words that cover all that must agree.
std::map<std::string, std::string> Tensors(const v1::Schema& schema) {
  std::map<std::string, std::string> tensors;
  for (const v1::TensorSpec& spec : schema.parameters()) {
    tensors[absl::StrJoin(spec.names(), " = ")] = "a parameter of " + ShapeAndType(spec);
  }
  for (int i = 0; i < schema.tables_size(); ++i) {
    const v1::Table& table = schema.tables(i);
    tensors[absl::StrJoin(table.tensor().names(), " = ")] =
        absl::StrCat("table ", i + 1, ", a ", table.frozen() ? "frozen " : "",
                     table.remote() ? "gradsum.Embedding" : "sparse parameter", " of ",
                     ShapeAndType(table.tensor()));
  }
  for (int i = 0; i < schema.kept_size(); ++i) {
    tensors[absl::StrJoin(schema.kept(i).names(), " = ")] =
        "a buffer or frozen parameter of " + ShapeAndType(schema.kept(i));
  }
  return tensors;
}

absl::Status CheckModel(const v1::Schema& job, const v1::Schema& worker) {
  std::map<std::string, std::string> unmatched = Tensors(worker);
  for (const auto& [name, wanted] : Tensors(job)) {
    const auto found = unmatched.extract(name);
    if (found.empty()) return BadInput("its model lacks \"", name, "\", ", wanted);
    if (found.mapped() != wanted) {
      return BadInput("its \"", name, "\" is ", found.mapped(), ", but the job's is ", wanted);
    }
  }
  if (!unmatched.empty()) {
    return BadInput("its model has \"", unmatched.begin()->first, "\", which the job's lacks");
  }
  const auto names = [](const v1::TensorSpec& spec) { return absl::StrJoin(spec.names(), " = "); };
  for (int i = 0; i < job.kept_size(); ++i) {
    if (i >= worker.kept_size() || names(job.kept(i)) != names(worker.kept(i))) {
      return BadInput("its model registers \"", names(job.kept(i)), "\" in another order");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckData(const char* name, const v1::DatasetSpec& job,
                       const v1::DatasetSpec& worker) {
  if (job.size() != worker.size()) {
    return BadInput("its ", name, " set has ", worker.size(), " samples, but the job's has ",
                    job.size());
  }
  if (job.fingerprint() != worker.fingerprint()) {
    return BadInput("its ", name, " set has other contents than the job's (another fingerprint)");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckProtocol(int protocol) {
  if (protocol == kProtocolVersion) return absl::OkStatus();
  return BadInput("it speaks protocol version ", protocol, ", but the server speaks ",
                  kProtocolVersion, "; run the same gradsum release everywhere");
}

absl::Status CheckAgreement(const v1::Description& job, const v1::Description& worker) {
  if (job.source_hash() != worker.source_hash()) {
    return BadInput("its copy of the task's source file differs from the job's");
  }
  GRADSUM_RETURN_IF_ERROR(CheckModel(job.schema(), worker.schema()));
  GRADSUM_RETURN_IF_ERROR(CheckData("training", job.train(), worker.train()));
  return CheckData("evaluation", job.eval(), worker.eval());
}

}  // namespace gradsum
