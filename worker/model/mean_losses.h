#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "worker/model/slopes.h"
#include "worker/task/workload.h"

namespace gradsum {

// Notes the value and the divisor of each of torch's mean losses that a step calls, so that the
// whole batch's divisor can take the place of the call's own. A call with nothing to average gives
// 0 in place of NaN. The object must live until backward has ended, which may run a checkpointed
// loss again.
class MeanLosses {
 public:
  // The calls from `per_sample_sites` are each about one sample, so their divisors stay. So does
  // the NaN of the calls with `empty_keys`, which have nothing to average in the whole batch.
  MeanLosses(Workload& workload, const std::set<std::string>& per_sample_sites,
             std::set<std::string> empty_keys);
  ~MeanLosses();

  // Leaves torch's losses as they are while it lives, for code that sees the whole batch.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    const bool was_in_use_;
  };

  // Ends the noting. Adds the calls to the step's result, and gives its scalars their slopes.
  void AddTo(StepResult& result);

  // For the kernels: the value to return for a call of the operator `name`.
  at::Tensor Note(const std::string& name, const at::Tensor& losses, const Number& divisor);

  // For the kernels: a sum of KL divergences, which F.kl_div's "batchmean" then divides by `rows`.
  void NoteDivergence(const at::Tensor& sum, int64_t rows) { divergence_ = {sum, rows}; }
  // Returns the quotient if the division is that "batchmean", or else an undefined tensor.
  at::Tensor NoteDivision(const at::Tensor& dividend, const Number& divisor);

  // The keys among a whole batch's counts whose calls had nothing to average.
  static std::set<std::string> EmptyKeys(const CountsByName& counts);

  // Whether this thread is noting calls.
  static bool Noting();

 private:
  Workload& workload_;
  const std::set<std::string>& per_sample_sites_;
  const std::set<std::string> empty_keys_;
  const c10::impl::IncludeDispatchKeyGuard intercepting_;
  std::vector<MeanLoss> means_;
  std::map<std::string, int> sites_;
  std::map<std::string, int> calls_by_path_;
  std::vector<Number> other_divisors_;
  std::pair<at::Tensor, int64_t> divergence_;
  std::optional<Slopes> slopes_;
};

}  // namespace gradsum
