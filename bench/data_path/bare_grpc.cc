#include <stdexcept>
#include <thread>
#include <utility>

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "bench/data_path/transport.h"
#include "common/rpc/channel.h"

namespace gradsum::bench {
namespace {

// One call, and one thread at each end. The channel has gradsum's settings.
class BareGrpc final : public Transport {
 public:
  explicit BareGrpc(Network network) : network_(std::move(network)) {}

  int Listen() override {
    int port = 0;
    grpc::ServerBuilder builder;
    ConfigureServer(builder, network_);
    builder.AddListeningPort("127.0.0.1:0", network_.credentials.ForServer(), &port);
    builder.RegisterAsyncGenericService(&service_);
    server_queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    std::thread([this] { Echo(); }).detach();
    return port;
  }

  void Connect(int port) override {
    stub_ = std::make_unique<grpc::GenericStub>(MakeChannel({"127.0.0.1", port}, network_));
    call_ = stub_->PrepareCall(&context_, "/bench/Echo", &queue_);
    call_->StartCall(this);
    if (Next(queue_) == nullptr) throw std::runtime_error("gRPC can't connect");
  }

  void RoundTrip() override {
    int64_t sent = 0;
    int64_t received = 0;
    grpc::ByteBuffer message;
    const auto write = [&] {
      const grpc::Slice chunk(&outgoing_[sent * kChunkFloats], kChunkBytes,
                              grpc::Slice::STATIC_SLICE);
      call_->Write(grpc::ByteBuffer(&chunk, 1), &sent);
    };
    write();
    call_->Read(&message, &received);
    while (sent < kChunks || received < kChunks) {
      const void* done = Next(queue_);
      if (done == nullptr) throw std::runtime_error("the gRPC call has ended");
      if (done == &sent) {
        if (++sent < kChunks) write();
      } else {
        message.Clear();
        if (++received < kChunks) call_->Read(&message, &received);
      }
    }
  }

 private:
  // Null if the operation failed.
  static void* Next(grpc::CompletionQueue& queue) {
    void* tag = nullptr;
    bool ok = false;
    return queue.Next(&tag, &ok) && ok ? tag : nullptr;
  }

  void Echo() {
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter stream(&context);
    service_.RequestCall(&context, &stream, server_queue_.get(), server_queue_.get(), this);
    while (Next(*server_queue_) != nullptr) {
      grpc::ByteBuffer message;
      stream.Read(&message, this);
      if (Next(*server_queue_) == nullptr) return;
      stream.Write(message, this);
    }
  }

  const Network network_;
  grpc::AsyncGenericService service_;
  std::unique_ptr<grpc::ServerCompletionQueue> server_queue_;
  std::unique_ptr<grpc::Server> server_;

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericStub> stub_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
};

}  // namespace

std::unique_ptr<Transport> MakeBareGrpc(const Network& network) {
  return std::make_unique<BareGrpc>(network);
}

}  // namespace gradsum::bench
