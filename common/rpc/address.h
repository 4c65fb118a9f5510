#pragma once

#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace gradsum {

namespace v1 {
class Endpoint;
}

struct Address {
  // A name or an IP address, without brackets.
  std::string host;
  int port = 0;

  // Reads HOST:PORT or [IPV6]:PORT.
  static absl::StatusOr<Address> Parse(absl::string_view text);

  std::string ToString() const;
  // True only if certain without a look-up, because a loopback listener may go unguarded.
  bool IsLoopback() const;
  // Stands for all of a host's addresses, so nobody can connect to it by this name.
  bool IsWildcard() const;
  // The host is an IP address, not a name.
  bool IsIp() const;
};

// Where a process that reaches the coordinator at `coordinator` finds `endpoint`.
Address Resolve(const v1::Endpoint& endpoint, const Address& coordinator);

}  // namespace gradsum
