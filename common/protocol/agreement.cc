#include "common/protocol/agreement.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include "common/base/checksum.h"
#include "common/base/status.h"
#include "common/layout/tensor_spec.h"
#include "common/protocol/plan.h"
#include "common/protocol/protocol.h"

namespace gradsum {
namespace {

// Maps each tensor's names to a description of all that a worker and the job must agree on.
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
  for (int i = 0; i < schema.untrained_size(); ++i) {
    tensors[absl::StrJoin(schema.untrained(i).names(), " = ")] =
        "a buffer or frozen parameter of " + ShapeAndType(schema.untrained(i));
  }
  return tensors;
}

// Either side may lack fields of the samples that the other side has.
std::optional<std::string> DataDifference(const char* name, const v1::DatasetSpec& run,
                                          const v1::DatasetSpec& worker) {
  if (EpochsMayDiffer(run) != EpochsMayDiffer(worker) || run.is_stream() != worker.is_stream()) {
    return absl::StrCat("its ", name, " set and the job's differ in being a stream, or in having ",
                        "a sample_order");
  }
  if (run.size() != worker.size()) {
    return absl::StrCat("its ", name, " set has ", worker.size(), " samples, but the job's has ",
                        run.size());
  }
  if (run.fingerprint() != worker.fingerprint()) {
    return absl::StrCat("its ", name,
                        " set has other contents than the job's (another fingerprint)");
  }
  for (const v1::FieldDigest& wanted : run.fields()) {
    for (const v1::FieldDigest& found : worker.fields()) {
      if (found.name() != wanted.name() || DigestsMatch(wanted, found)) continue;
      return absl::StrCat("its ", name, " set has other contents than the job's, in ",
                          wanted.name(),
                          ". If the files are the same, sort what os.listdir or glob gives, and "
                          "seed what the dataset draws");
    }
  }
  return std::nullopt;
}

// Skips modules that one side lacks: their import depends on the host, or on a module that differs.
std::optional<std::string> CodeDifference(const v1::Description& run,
                                          const v1::Description& worker) {
  if (run.source_hash() != worker.source_hash()) {
    return "its copy of the task's source file differs from the job's";
  }
  std::map<std::string, std::string> checksums;
  for (const v1::Source& source : run.sources()) checksums[source.module()] = source.checksum();
  for (const v1::Source& source : worker.sources()) {
    const auto wanted = checksums.find(source.module());
    if (wanted != checksums.end() && wanted->second != source.checksum()) {
      return absl::StrCat("its copy of the module \"", source.module(),
                          "\" differs from the job's");
    }
  }
  return std::nullopt;
}

}  // namespace

bool DigestsMatch(const v1::FieldDigest& wanted, const v1::FieldDigest& found) {
  constexpr double kRounding = 1e-5;
  const double distance = std::max(std::abs(found.projection() - wanted.projection()),
                                   std::abs(found.norm() - wanted.norm()));
  return found.checksum() == wanted.checksum() && distance <= kRounding * wanted.norm();
}

std::string SourceChecksum(absl::string_view text) {
  return Checksum(absl::StrReplaceAll(absl::StripPrefix(text, "\xef\xbb\xbf"), {{"\r\n", "\n"}}));
}

std::map<std::string, std::string> IdentityDifferences(const v1::Description& run,
                                                       const v1::Description& worker) {
  std::map<std::string, std::string> differences;
  const auto add = [&](const char* key, const std::optional<std::string>& difference) {
    if (difference) differences[key] = *difference;
  };
  add("task", CodeDifference(run, worker));
  add("data", DataDifference("training", run.train(), worker.train()));
  add("eval", DataDifference("evaluation", run.eval(), worker.eval()));
  if (!run.init_checksum().empty() && !worker.init_checksum().empty() &&
      run.init_checksum() != worker.init_checksum()) {
    add("init", "its `init` file has other contents than the one that the job started from");
  }
  return differences;
}

absl::Status CheckIdentity(const v1::Description& run, const v1::Description& worker) {
  const std::map<std::string, std::string> differences = IdentityDifferences(run, worker);
  if (differences.empty()) return absl::OkStatus();
  // A difference in the code may well be the cause of the other differences.
  return BadInput(differences.rbegin()->second);
}

absl::Status CheckProtocol(int protocol) {
  if (protocol == kProtocolVersion) return absl::OkStatus();
  return BadInput("it speaks protocol version ", protocol, ", but the server speaks ",
                  kProtocolVersion, "; run the same gradsum release everywhere");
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
  for (int i = 0; i < job.untrained_size(); ++i) {
    if (i >= worker.untrained_size() || names(job.untrained(i)) != names(worker.untrained(i))) {
      return BadInput("its model registers \"", names(job.untrained(i)), "\" in another order");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckAgreement(const v1::Description& job, const v1::Description& worker) {
  GRADSUM_RETURN_IF_ERROR(CheckIdentity(job, worker));
  return CheckModel(job.schema(), worker.schema());
}

}  // namespace gradsum
