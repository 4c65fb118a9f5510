#include "worker/devices/device_stream.h"

#include <utility>

#include "common/protocol/socket_stream.h"

namespace gradsum {

std::unique_ptr<StreamToDevice> MakeStreamToDevice(UniqueFd socket) {
  return std::make_unique<SocketStream<v1::DeviceEvent, v1::DeviceOrder>>(std::move(socket));
}

std::unique_ptr<StreamToAgent> MakeStreamToAgent(UniqueFd socket) {
  return std::make_unique<SocketStream<v1::DeviceOrder, v1::DeviceEvent>>(std::move(socket));
}

}  // namespace gradsum
