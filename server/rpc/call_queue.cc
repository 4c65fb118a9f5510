#include "server/rpc/call_queue.h"

#include <algorithm>
#include <utility>

#include <grpcpp/completion_queue.h>

#include "common/base/usable_cpus.h"
#include "common/tensor/compute_threads.h"

namespace gradsum {
namespace {

using OnDone = std::function<void(bool)>;

constexpr int kFewestThreads = 2;
constexpr int kMostThreads = 16;

}  // namespace

CallQueue::CallQueue(std::unique_ptr<grpc::ServerCompletionQueue> queue)
    : queue_(std::move(queue)), ticket_(nullptr, [this](void*) { tickets_returned_.Notify(); }) {}

CallQueue::~CallQueue() = default;

void CallQueue::Start() {
  for (int i = 0; i < std::clamp(UsableCpus(), kFewestThreads, kMostThreads); ++i) {
    threads_.emplace_back([this] {
      KeepOperationsOnThisThread();
      std::unique_ptr<OnDone> on_done;
      void* tag = nullptr;
      bool ok = false;
      const auto act = [&] {
        if (on_done) (*std::exchange(on_done, nullptr))(ok);
      };
      // An operation that completes at once then stays on this thread, and wakes no other.
      while (queue_->DoThenAsyncNext(act, &tag, &ok, gpr_inf_future(GPR_CLOCK_MONOTONIC)) ==
             grpc::CompletionQueue::GOT_EVENT) {
        on_done.reset(static_cast<OnDone*>(tag));
      }
    });
  }
}

void CallQueue::Drain() {
  ticket_.reset();
  tickets_returned_.WaitForNotification();
  queue_->Shutdown();
  threads_.clear();
}

void* CallQueue::Tag(OnDone on_done) { return new OnDone(std::move(on_done)); }

}  // namespace gradsum
