#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "common/base/blocking_queue.h"
#include "common/base/message_stream.h"

namespace gradsum {

// One end of a stream within a process. What was written before Close can still be read.
template <typename In, typename Out>
class PipeEnd final : public MessageStream<In, Out> {
 public:
  PipeEnd() = default;
  ~PipeEnd() override { Close(); }

  // Call it once.
  std::unique_ptr<PipeEnd<Out, In>> OtherEnd() {
    auto other = std::make_unique<PipeEnd<Out, In>>();
    other->in_ = out_;
    other->out_ = in_;
    return other;
  }

  bool Read(In& message) override {
    std::optional<In> next = in_->Pop();
    if (!next) return false;
    message = *std::move(next);
    return true;
  }
  bool Write(const Out& message) override { return out_->Push(message); }
  void Close() override {
    in_->Close();
    out_->Close();
  }

 private:
  friend class PipeEnd<Out, In>;

  std::shared_ptr<BlockingQueue<In>> in_ = std::make_shared<BlockingQueue<In>>();
  std::shared_ptr<BlockingQueue<Out>> out_ = std::make_shared<BlockingQueue<Out>>();
};

}  // namespace gradsum
