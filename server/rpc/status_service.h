#pragma once

#include <functional>
#include <memory>

#include "common/rpc/credentials.h"
#include "gradsum/v1/status.pb.h"

namespace grpc {
class Service;
}

namespace gradsum {

// Serves gradsum.v1.StatusService.
std::shared_ptr<grpc::Service> MakeStatusService(std::function<v1::JobStatus()> status,
                                                 Credentials credentials);

}  // namespace gradsum
