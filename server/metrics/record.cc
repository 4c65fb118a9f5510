#include "server/metrics/record.h"

#include "common/protocol/tally.h"

namespace gradsum {

Record ToRecord(const v1::Report& report) {
  Record record{.samples = report.samples(), .loss = TotalLoss(report)};
  for (const v1::Term& term : report.losses()) record.losses[term.name()] = TermValue(term, report);
  for (const v1::Term& term : report.metrics()) {
    if (term.name().starts_with(kCollectedPrefix)) continue;
    record.metrics[term.name()] = TermValue(term, report);
  }
  return record;
}

}  // namespace gradsum
