#pragma once

#include <netdb.h>

#include <memory>
#include <string>

#include "common/rpc/address.h"

namespace gradsum {

using SocketAddresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// The TCP socket addresses that `address` stands for. Null if the host's name isn't known.
inline SocketAddresses LookUp(const Address& address) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &first);
  return {error == 0 ? first : nullptr, freeaddrinfo};
}

}  // namespace gradsum
