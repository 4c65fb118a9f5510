#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>
#include <thread>

#include "bench/data_path/transport.h"

namespace gradsum::bench {
namespace {

void Check(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), "TCP");
}

sockaddr_in Loopback(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

class Tcp final : public Transport {
 public:
  int Listen() override {
    sockaddr_in address = Loopback(0);
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    Check(bind(socket_, generic, size) == 0 && listen(socket_, 1) == 0 &&
          getsockname(socket_, generic, &size) == 0);
    std::thread([this] {
      socket_ = accept(socket_, nullptr, nullptr);
      for (int64_t i = 0; Receive(i % kChunks) && Send(incoming_, i % kChunks); ++i) {
      }
    }).detach();
    return ntohs(address.sin_port);
  }

  void Connect(int port) override {
    const sockaddr_in address = Loopback(port);
    Check(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  }

  void RoundTrip() override {
    const std::jthread sender([this] {
      for (int64_t chunk = 0; chunk < kChunks; ++chunk) Check(Send(outgoing_, chunk));
    });
    for (int64_t chunk = 0; chunk < kChunks; ++chunk) Check(Receive(chunk));
  }

 private:
  bool Send(const std::vector<float>& from, int64_t chunk) const {
    return send(socket_, &from[chunk * kChunkFloats], kChunkBytes, 0) == kChunkBytes;
  }
  bool Receive(int64_t chunk) {
    return recv(socket_, &incoming_[chunk * kChunkFloats], kChunkBytes, MSG_WAITALL) == kChunkBytes;
  }

  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
};

}  // namespace

std::unique_ptr<Transport> MakeTcp() { return std::make_unique<Tcp>(); }

}  // namespace gradsum::bench
