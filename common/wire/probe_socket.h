#pragma once

#include <optional>
#include <string>
#include <utility>

#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include "common/base/unique_fd.h"
#include "common/wire/address.h"

namespace gradsum {

// A TCP connection for one short exchange. Nothing blocks past the deadline, not even the look-up.
class ProbeSocket {
 public:
  static std::optional<ProbeSocket> Connect(const Address& address, absl::Time deadline);

  // A failure shows in the next Receive.
  void Send(absl::string_view bytes);

  // The next bytes to arrive. Empty once the peer has hung up or the deadline has passed.
  std::string Receive();

  bool timed_out() const { return timed_out_; }

 private:
  ProbeSocket(UniqueFd fd, absl::Time deadline) : fd_(std::move(fd)), deadline_(deadline) {}

  UniqueFd fd_;
  absl::Time deadline_;
  bool timed_out_ = false;
};

}  // namespace gradsum
