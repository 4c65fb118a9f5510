#include "worker/devices/device_stream.h"

#include <sys/socket.h>

#include <utility>

#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/util/delimited_message_util.h>

namespace gradsum {
namespace {

namespace pb = google::protobuf;

template <typename In, typename Out>
class SocketStream final : public MessageStream<In, Out> {
 public:
  explicit SocketStream(UniqueFd socket)
      : socket_(std::move(socket)), input_(socket_.get()), output_(socket_.get()) {}

  bool Read(In& message) override {
    message.Clear();
    return pb::util::ParseDelimitedFromZeroCopyStream(&message, &input_, nullptr);
  }
  bool Write(const Out& message) override {
    return pb::util::SerializeDelimitedToZeroCopyStream(message, &output_) && output_.Flush();
  }
  void Close() override { shutdown(socket_.get(), SHUT_RDWR); }

 private:
  UniqueFd socket_;
  pb::io::FileInputStream input_;
  pb::io::FileOutputStream output_;
};

}  // namespace

std::unique_ptr<StreamToDevice> MakeStreamToDevice(UniqueFd socket) {
  return std::make_unique<SocketStream<v1::DeviceEvent, v1::DeviceOrder>>(std::move(socket));
}

std::unique_ptr<StreamToHub> MakeStreamToHub(UniqueFd socket) {
  return std::make_unique<SocketStream<v1::DeviceOrder, v1::DeviceEvent>>(std::move(socket));
}

}  // namespace gradsum
