#include "common/rpc/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <optional>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>

#include "common/base/status.h"
#include "gradsum/v1/coordinator.pb.h"

namespace gradsum {
namespace {

// An IPv4 address comes back mapped, as ::ffff:a.b.c.d.
std::optional<in6_addr> ParseIp(const std::string& host) {
  in6_addr ip;
  const bool is_v4 = inet_pton(AF_INET, host.c_str(), &ip) == 1;
  const std::string text = is_v4 ? "::ffff:" + host : host.substr(0, host.find('%'));
  if (inet_pton(AF_INET6, text.c_str(), &ip) != 1) return std::nullopt;
  return ip;
}

}  // namespace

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
  // Short and octal forms don't count: 0177.0.0.1 is loopback to some resolvers only.
  const std::optional<in6_addr> ip = ParseIp(host);
  if (!ip) return absl::EqualsIgnoreCase(host, "localhost");
  return IN6_IS_ADDR_LOOPBACK(&*ip) ||
         (IN6_IS_ADDR_V4MAPPED(&*ip) && ip->s6_addr[12] == IN_LOOPBACKNET);
}

bool Address::IsWildcard() const {
  if (const std::optional<in6_addr> ip = ParseIp(host)) {
    return IN6_IS_ADDR_UNSPECIFIED(&*ip) || (IN6_IS_ADDR_V4MAPPED(&*ip) && ip->s6_addr32[3] == 0);
  }
  in_addr short_form;
  return inet_aton(host.c_str(), &short_form) != 0 && short_form.s_addr == INADDR_ANY;
}

bool Address::IsIp() const { return ParseIp(host).has_value(); }

Address Resolve(const v1::Endpoint& endpoint, const Address& coordinator) {
  return {.host = endpoint.host().empty() ? coordinator.host : endpoint.host(),
          .port = endpoint.port() == 0 ? coordinator.port : endpoint.port()};
}

}  // namespace gradsum
