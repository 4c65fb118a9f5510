#pragma once

#include <string>

namespace gradsum::test {

// A loopback port that refuses connections and that the kernel hands to nobody else. A server that
// is told its number can still listen on it.
class ReservedPort {
 public:
  ReservedPort();
  ReservedPort(const ReservedPort&) = delete;
  ReservedPort& operator=(const ReservedPort&) = delete;
  ~ReservedPort();

  // HOST:PORT
  const std::string& address() const { return address_; }

 private:
  int socket_;
  std::string address_;
};

}  // namespace gradsum::test
