#pragma once

namespace gradsum {

// One end of an ordered, two-way stream of messages. One thread may read while another writes.
template <typename In, typename Out>
class MessageStream {
 public:
  virtual ~MessageStream() = default;

  // Both block, and return false once the stream has ended.
  virtual bool Read(In& message) = 0;
  virtual bool Write(const Out& message) = 0;

  // Ends the stream and releases blocked calls. Any thread may call it.
  virtual void Close() = 0;
};

}  // namespace gradsum
