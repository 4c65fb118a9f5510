#include "server/shard/version_ledger.h"

#include <algorithm>
#include <limits>

#include <absl/cleanup/cleanup.h>

#include "common/base/status.h"

namespace gradsum {
namespace {

// Declared before a lock, it makes the calls after that lock is released.
template <typename Answers>
auto CallLater(const Answers& answers) {
  return absl::MakeCleanup([&answers] {
    for (const auto& [callback, slot] : answers) callback(slot);
  });
}

}  // namespace

absl::StatusOr<std::optional<ShardAttempt>> VersionLedger::Admit(const v1::PushHeader& header,
                                                                 size_t piece) {
  Answers answers;
  const auto answer = CallLater(answers);
  absl::MutexLock lock(&mutex_);
  if (header.attempt() <= dropped_ || header.attempt() < attempt_.id) return std::nullopt;
  if (header.attempt() > attempt_.id) {
    GRADSUM_RETURN_IF_ERROR(Begin(header));
    answers = TakeDecided(0, waiting_.size());
  }
  if (header.base() != attempt_.base || header.shares() != attempt_.shares) {
    return absl::FailedPreconditionError("a push disagrees with the others of its attempt");
  }
  auto pushed = pushed_[header.rank() * made_by_.size() + piece];
  if (pushed) return std::nullopt;
  pushed = true;
  return attempt_;
}

absl::Status VersionLedger::Begin(const v1::PushHeader& header) {
  int slot = attempt_.slot;
  if (header.base() == attempt_.id && updated_ == made_by_.size()) {
    current_ = attempt_.id;
    slot = 1 - slot;
  } else if (current_ == 0 && stateless_ == made_by_.size()) {
    current_ = header.base();
  } else if (header.base() != current_) {
    return absl::FailedPreconditionError("a push is based on a version that this shard lacks");
  }
  attempt_ = {header.attempt(), header.base(), header.shares(), header.lr_factor(), slot};
  pushed_.assign(header.shares() * made_by_.size(), false);
  summed_ = 0;
  updated_ = header.base() == 0 ? stateless_ : 0;
  return absl::OkStatus();
}

bool VersionLedger::NoteSummed(const ShardAttempt& attempt) {
  absl::MutexLock lock(&mutex_);
  return attempt.id == attempt_.id && ++summed_ == made_by_.size();
}

std::optional<ShardAttempt> VersionLedger::TakeSummed(uint64_t attempt) {
  absl::MutexLock lock(&mutex_);
  if (attempt != attempt_.id || summed_ != made_by_.size() || made_by_.empty()) return std::nullopt;
  summed_ = 0;
  return attempt_;
}

bool VersionLedger::NoteUpdated(const ShardAttempt& attempt, size_t piece) {
  Answers answers;
  const auto answer = CallLater(answers);
  absl::MutexLock lock(&mutex_);
  if (attempt.id != attempt_.id) return false;
  made_by_[piece] = attempt.id;
  answers = TakeDecided(piece, piece + 1);
  return ++updated_ == made_by_.size();
}

void VersionLedger::WhenDecided(uint64_t version, size_t piece, OnDecided callback) {
  Answers answers;
  const auto answer = CallLater(answers);
  absl::MutexLock lock(&mutex_);
  waiting_[piece].emplace_back(version, std::move(callback));
  answers = TakeDecided(piece, piece + 1);
}

VersionLedger::Answers VersionLedger::TakeDecided(size_t begin, size_t end) {
  Answers answers;
  for (size_t piece = begin; piece < end; ++piece) {
    for (auto one = waiting_[piece].begin(); one != waiting_[piece].end();) {
      const uint64_t version = one->first;
      if (version > dropped_ && version >= attempt_.id && version != made_by_[piece]) {
        ++one;
        continue;
      }
      answers.emplace_back(std::move(one->second), closed_ ? std::nullopt : SlotOf(version, piece));
      one = waiting_[piece].erase(one);
    }
  }
  return answers;
}

std::optional<int> VersionLedger::SlotOf(uint64_t version) {
  absl::MutexLock lock(&mutex_);
  return SlotOf(version, 0);
}

std::optional<int> VersionLedger::SlotOf(uint64_t version, size_t piece) const {
  if (version == 0) return std::nullopt;
  if (version == attempt_.id && made_by_[piece] == version) return attempt_.slot;
  if (version == current_) return 1 - attempt_.slot;
  return std::nullopt;
}

void VersionLedger::Drop(uint64_t attempt) {
  Answers answers;
  const auto answer = CallLater(answers);
  absl::MutexLock lock(&mutex_);
  dropped_ = std::max(dropped_.load(), attempt);
  answers = TakeDecided(0, waiting_.size());
}

void VersionLedger::Close() {
  {
    absl::MutexLock lock(&mutex_);
    closed_ = true;
  }
  Drop(std::numeric_limits<uint64_t>::max());
}

}  // namespace gradsum
