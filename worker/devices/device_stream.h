#pragma once

#include <memory>

#include "common/base/message_stream.h"
#include "common/base/unique_fd.h"
#include "gradsum/v1/device.pb.h"

namespace gradsum {

// The two ends of the stream between a worker's agent and one of its devices.
using StreamToDevice = MessageStream<v1::DeviceEvent, v1::DeviceOrder>;
using StreamToAgent = MessageStream<v1::DeviceOrder, v1::DeviceEvent>;

// Each takes one end of a socket pair. The stream ends when the other process does.
std::unique_ptr<StreamToDevice> MakeStreamToDevice(UniqueFd socket);
std::unique_ptr<StreamToAgent> MakeStreamToAgent(UniqueFd socket);

}  // namespace gradsum
