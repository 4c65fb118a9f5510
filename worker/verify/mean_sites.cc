#include "worker/verify/mean_sites.h"

#include "common/tensor/guard.h"

namespace gradsum {

// A place in a loop over the samples is called twice as often when each sample is taken twice.
bool LearnMeanSites(Probe& probe, const SampleRequest& samples,
                    const std::map<std::string, int>& seen) {
  MeanSites& sites = probe.runner().mean_sites();
  std::map<std::string, int> open = seen;
  std::erase_if(open, [&](const auto& site) { return sites.known.contains(site.first); });
  const size_t before = sites.per_sample.size();
  const auto settle = [&](const std::string& site, bool per_sample) {
    sites.known.insert(site);
    if (per_sample) sites.per_sample.insert(site);
  };
  // In halves, so that twice the samples still fit in memory.
  for (const SampleRequest& half : CutEvenly(samples, SizeOf(samples) > 2 ? 2 : 1)) {
    if (open.empty()) break;
    const ProbeOptions as_part = {.call = {.is_part = true}};
    Measurement once = probe.Terms({half}, as_part);
    Measurement twice = probe.Terms({Join({half, half})}, as_part);
    if (absl::IsResourceExhausted(twice.status) && SizeOf(samples) > 2) ThrowIfError(twice.status);
    if (!once.status.ok() || !twice.status.ok()) continue;
    for (const auto& [site, calls] : once.mean_sites) {
      if (open.erase(site) > 0) settle(site, twice.mean_sites[site] == 2 * calls);
    }
  }
  for (const auto& [site, calls] : open) settle(site, calls > 1 && calls == SizeOf(samples));
  return sites.per_sample.size() > before;
}

}  // namespace gradsum
