#include "common/wire/address.h"

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>

#include "common/base/status.h"
#include "gradsum/v1/coordinator.pb.h"

namespace gradsum {

absl::StatusOr<Address> Address::Parse(absl::string_view text) {
  const size_t colon = text.rfind(':');
  absl::string_view host = text.substr(0, colon);
  const bool bracketed = host.size() > 2 && host.front() == '[' && host.back() == ']';
  if (bracketed) host = host.substr(1, host.size() - 2);
  const auto allowed = [&](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(bracketed ? ":.%" : ".-_", c);
  };
  Address address{.host = std::string(host)};
  if (colon == absl::string_view::npos || host.empty() || !std::ranges::all_of(host, allowed) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return BadInput("\"", text, "\" is not HOST:PORT, such as 127.0.0.1:7100 or [::1]:7100");
  }
  return address;
}

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

bool Address::IsLoopback() const {
  return host == "localhost" || host == "::1" || absl::StartsWith(host, "127.");
}

Address Resolve(const v1::Endpoint& endpoint, const Address& coordinator) {
  return {.host = endpoint.host().empty() ? coordinator.host : endpoint.host(),
          .port = endpoint.port() == 0 ? coordinator.port : endpoint.port()};
}

}  // namespace gradsum
