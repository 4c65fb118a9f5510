#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>

namespace gradsum::simulation {

// How often each thing worth testing has happened.
using Tally = std::map<std::string, int64_t>;

// Throws unless the product keeps a promise.
inline void Require(bool kept, const char* promise) {
  if (!kept) throw std::logic_error(promise);
}
inline void Require(const absl::Status& status) {
  if (!status.ok()) throw std::logic_error(status.ToString());
}

// Every choice of one run, from its seed: what happens next, and which faults.
class Schedule {
 public:
  Schedule(uint64_t seed, Tally& tally) : random_(seed), tally_(tally), faults_left_(Below(9)) {}

  int Below(size_t bound) { return static_cast<int>(random_() % bound); }

  // True about once in `odds` calls, until the run's faults are used up.
  bool Fault(const char* name, int odds) {
    if (faults_left_ == 0 || Below(odds) != 0) return false;
    --faults_left_;
    Note(name);
    return true;
  }
  void Note(const char* name) { ++tally_[name]; }

  // Offers something that could happen now. One with a lower `speed` tends to be overtaken.
  void Offer(int speed, std::function<void()> action) {
    total_speed_ += speed;
    if (Below(total_speed_) < speed) chosen_ = std::move(action);
  }
  // Does one of the things offered. Returns false if there were none.
  bool Act() {
    if (std::exchange(total_speed_, 0) == 0) return false;
    std::exchange(chosen_, nullptr)();
    return true;
  }

  int AnySpeed() { return 1 << (2 * Below(4)); }

  // The first message of a stream. Now and then a copy stays behind, to come again later.
  template <typename Message>
  Message Deliver(std::deque<Message>& stream, bool may_repeat) {
    Message message = std::move(stream.front());
    stream.pop_front();
    if (may_repeat && Below(12) == 0) {
      Note("duplicates");
      stream.insert(stream.begin() + Below(stream.size() + 1), message);
    }
    return message;
  }

 private:
  std::mt19937_64 random_;
  Tally& tally_;
  int faults_left_;
  int total_speed_ = 0;
  std::function<void()> chosen_;
};

}  // namespace gradsum::simulation
