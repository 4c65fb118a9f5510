#pragma once

#include <sys/socket.h>

#include <utility>

#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/util/delimited_message_util.h>

#include "common/base/message_stream.h"
#include "common/base/unique_fd.h"

namespace gradsum {

// Protobuf messages over one end of a Unix socket. The stream ends when the other process does.
template <typename In, typename Out>
class SocketStream final : public MessageStream<In, Out> {
 public:
  explicit SocketStream(UniqueFd socket)
      : socket_(std::move(socket)), input_(socket_.get()), output_(socket_.get()) {}

  bool Read(In& message) override {
    message.Clear();
    return google::protobuf::util::ParseDelimitedFromZeroCopyStream(&message, &input_, nullptr);
  }
  bool Write(const Out& message) override {
    return google::protobuf::util::SerializeDelimitedToZeroCopyStream(message, &output_) &&
           output_.Flush();
  }
  void Close() override { shutdown(socket_.get(), SHUT_RDWR); }

 private:
  UniqueFd socket_;
  google::protobuf::io::FileInputStream input_;
  google::protobuf::io::FileOutputStream output_;
};

}  // namespace gradsum
