#include "common/base/background_writer.h"

#include <unistd.h>

#include <cerrno>
#include <thread>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

namespace gradsum {
namespace {

constexpr size_t kMostTextsWaiting = 10'000;

// Not through stdio, whose lock the exit of the process would wait for.
void WriteAll(int descriptor, absl::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written < 0 && errno != EINTR) return;
    if (written > 0) text.remove_prefix(written);
  }
}

}  // namespace

BackgroundWriter& BackgroundWriter::ForStdout() {
  static auto* const writer = new BackgroundWriter;
  return *writer;
}

BackgroundWriter& BackgroundWriter::ForStderr() {
  static auto* const writer = new BackgroundWriter;
  return *writer;
}

BackgroundWriter& BackgroundWriter::ForFiles() {
  static auto* const writer = new BackgroundWriter;
  return *writer;
}

BackgroundWriter::BackgroundWriter() { std::thread(&BackgroundWriter::Run, this).detach(); }

void BackgroundWriter::Post(std::function<void()> write) {
  absl::MutexLock lock(&mutex_);
  writes_.push_back({std::move(write), absl::Now()});
}

void BackgroundWriter::PostText(int descriptor, std::string text) {
  {
    absl::MutexLock lock(&mutex_);
    if (writes_.size() >= kMostTextsWaiting) {
      ++texts_dropped_;
      return;
    }
    if (const size_t dropped = std::exchange(texts_dropped_, 0); dropped > 0) {
      text = absl::StrCat("(", dropped, " lines were left out while nothing read them)\n", text);
    }
  }
  Post([descriptor, text = std::move(text)] { WriteAll(descriptor, text); });
}

bool BackgroundWriter::Await(absl::Duration patience) {
  absl::MutexLock lock(&mutex_);
  if (writes_.empty()) return true;
  const size_t all = done_ + writes_.size();
  const auto are_done = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return done_ >= all; };
  return mutex_.AwaitWithDeadline(absl::Condition(&are_done), writes_.front().posted + patience);
}

void BackgroundWriter::Run() {
  const auto any = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !writes_.empty(); };
  while (true) {
    std::function<void()> write;
    {
      absl::MutexLock lock(&mutex_, absl::Condition(&any));
      write = std::move(writes_.front().run);
    }
    std::exchange(write, nullptr)();
    absl::MutexLock lock(&mutex_);
    writes_.pop_front();
    ++done_;
  }
}

}  // namespace gradsum
