#include "server/rpc/status_service.h"

#include <utility>

#include "common/rpc/rpc_status.h"
#include "gradsum/v1/status.grpc.pb.h"

namespace gradsum {
namespace {

class StatusService final : public v1::StatusService::Service {
 public:
  StatusService(std::function<v1::JobStatus()> status, Credentials credentials)
      : status_(std::move(status)), credentials_(std::move(credentials)) {}

  grpc::Status GetStatus(grpc::ServerContext* context, const v1::GetStatusRequest* /*request*/,
                         v1::GetStatusResponse* response) override {
    const absl::Status allowed = credentials_.Check(*context);
    if (allowed.ok()) *response->mutable_job() = status_();
    return ToRpc(allowed);
  }

 private:
  const std::function<v1::JobStatus()> status_;
  const Credentials credentials_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeStatusService(std::function<v1::JobStatus()> status,
                                                 Credentials credentials) {
  return std::make_shared<StatusService>(std::move(status), std::move(credentials));
}

}  // namespace gradsum
