#pragma once

#include <netdb.h>

#include <memory>
#include <string>

#include "common/wire/address.h"

namespace gradsum {

using SocketAddresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// A list of those that `address` stands for in TCP. Null if its name isn't known.
inline SocketAddresses LookUp(const Address& address) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &first);
  return {first, freeaddrinfo};
}

}  // namespace gradsum
