#pragma once

#include "common/base/message_stream.h"
#include "gradsum/v1/device.pb.h"

namespace gradsum {

// A device's end of the stream between it and the worker's agent.
using StreamToAgent = MessageStream<v1::DeviceOrder, v1::DeviceEvent>;

}  // namespace gradsum
