#include "tests/simulation/replica.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "common/protocol/snapshot.h"
#include "tests/simulation/schedule.h"

namespace gradsum::simulation {
namespace {

constexpr size_t kPartBytes = sizeof(Replica) / (kSnapshotWindow + 1);

}  // namespace

void Replica::Check(const Problem& problem, int64_t steps, bool evaluation_due) const {
  Require(buffer == steps && std::equal(weights.begin(), weights.begin() + kDense,
                                        problem.in_order.at(steps).begin()),
          "the state is that of one device");
  int expected = evaluation_due ? -1 : 0;
  for (int64_t step = 1; step <= steps; ++step) expected += problem.EvaluatesAfter(step) ? 1 : 0;
  Require(evaluations == expected, "the hook has seen each evaluation once");
}

std::deque<v1::SnapshotPart> Replica::ToSnapshot(const v1::SnapshotRequest& request) const {
  std::deque<v1::SnapshotPart> parts(1);
  v1::SnapshotHeader& header = *parts.front().mutable_header();
  header.add_untrained_hashes(hash_of_buffer);
  if (hash_of_buffer == 0 || std::ranges::count(request.known_hashes(), hash_of_buffer) == 0) {
    header.add_model()->add_names("steps");
  }
  std::string bytes(sizeof(Replica), '\0');
  std::memcpy(bytes.data(), this, bytes.size());
  for (size_t at = 0; at < bytes.size(); at += kPartBytes) {
    parts.emplace_back().set_data(bytes.substr(at, kPartBytes));
  }
  parts.emplace_back().mutable_end();
  for (v1::SnapshotPart& part : parts) part.set_transfer(request.transfer());
  return parts;
}

bool Replica::Load(const std::vector<v1::SnapshotPart>& parts) {
  std::string bytes;
  for (const v1::SnapshotPart& part : parts) bytes += part.data();
  if (bytes.size() < sizeof(Replica)) return false;
  Require(parts[0].has_header() && bytes.size() == sizeof(Replica), "snapshots don't mix");
  Replica loaded;
  std::memcpy(&loaded, bytes.data(), bytes.size());
  std::copy(weights.begin() + kDense, weights.end(), loaded.weights.begin() + kDense);
  if (parts[0].header().model().empty()) loaded.buffer = buffer;
  *this = loaded;
  return true;
}

}  // namespace gradsum::simulation
