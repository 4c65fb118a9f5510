#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace gradsum {

// A dense tensor's elements in row-major order, as bytes on its device, and copied to the host.
at::Tensor AsBytes(const at::Tensor& tensor);
std::string BytesOf(const at::Tensor& tensor);

// Notices writes to a dense tensor, and can undo them. The tensor is copied only when an operator
// is about to write to its memory under a Scope, so one that is only read costs nothing. That
// covers writes through `.data` and views. Compiled code calls no operators, so its writes show
// only in the version counter, and can be undone only after KeepStart.
class WatchedTensor {
 public:
  // Watches the operators that this thread calls while it lives.
  class Scope {
   public:
    // Without `copies`, writes are only noticed, and so can't be undone.
    explicit Scope(bool copies = true);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    c10::impl::IncludeDispatchKeyGuard guard_;
    const bool copied_before_;
  };

  explicit WatchedTensor(at::Tensor tensor);
  WatchedTensor(const WatchedTensor&) = delete;
  WatchedTensor& operator=(const WatchedTensor&) = delete;
  ~WatchedTensor();

  const at::Tensor& tensor() const { return tensor_; }
  // The bytes that Undo goes back to, if they have been copied.
  const std::optional<std::string>& start() const { return start_; }
  // Copies the start now, unless it has been copied already.
  void KeepStart();
  void SetStart(std::string bytes);

  // Counts the tensor as written, since code that can't be watched may write to it.
  void Suspect();
  bool WasWritten() const;
  // The tensor has been given other memory or another shape, as by `tensor.data = other`.
  bool WasMoved() const;
  bool WasResized() const;
  // Whether the tensor differs from the start. True after any write if the start wasn't copied.
  bool Changed();
  // Notes the tensor's current bytes, so that Undo needn't write if they become the start.
  void NoteBytes(std::string bytes);

  void Undo();
  // Makes the tensor's current value the start, and frees the copy.
  void Accept();

 private:
  void Register();
  void Unregister();

  const at::Tensor tensor_;
  // Keeps the tensor's memory and shape, which `tensor.data = other` would take away.
  at::Tensor alias_;
  int64_t version_ = 0;
  std::atomic<bool> written_ = false;
  std::optional<std::string> start_;
  std::optional<std::string> known_bytes_;
  // The tensor may differ from the start without having been written.
  bool stale_ = false;
};

}  // namespace gradsum
