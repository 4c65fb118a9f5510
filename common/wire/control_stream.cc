#include "common/wire/control_stream.h"

#include <grpcpp/impl/codegen/proto_utils.h>

#include "common/wire/client_stream.h"

namespace gradsum {

std::unique_ptr<WorkStream> OpenWorkStream(const std::shared_ptr<grpc::Channel>& channel) {
  auto stream = std::make_unique<ClientStream<v1::WorkResponse, v1::WorkRequest>>(channel);
  stream->Start("/gradsum.v1.CoordinatorService/Work");
  return stream;
}

std::unique_ptr<ServeStream> OpenServeStream(const std::shared_ptr<grpc::Channel>& channel) {
  auto stream = std::make_unique<ClientStream<v1::ServeResponse, v1::ServeRequest>>(channel);
  stream->Start("/gradsum.v1.CoordinatorService/Serve");
  return stream;
}

}  // namespace gradsum
