// A distribution's Abseil isn't instrumented, so TSan can't see what absl::Mutex orders. These
// definitions take the place of the library's, for gRPC too: each calls the real one and tells TSan
// when the lock changes hands. A locking function that is missing here causes false reports.

#include <dlfcn.h>

#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>

// NOLINTBEGIN(bugprone-reserved-identifier): not every compiler ships <sanitizer/tsan_interface.h>.
extern "C" void __tsan_acquire(void* address);
extern "C" void __tsan_release(void* address);
// NOLINTEND(bugprone-reserved-identifier)

namespace {

// The library's version of the caller, whose mangled name differs between distributions.
template <typename Function>
[[gnu::noinline]] Function* Real() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

// Any thread may evaluate a waiter's condition, at a time when it has the lock unknown to TSan.
struct LockedCondition {
  static bool Eval(LockedCondition* self) {
    __tsan_acquire(self->mutex);
    const bool holds = self->condition->Eval();
    __tsan_release(self->mutex);
    return holds;
  }

  absl::Mutex* mutex;
  const absl::Condition* condition;
};

// For a call that gives up a lock and returns with it.
class Waiting {
 public:
  explicit Waiting(absl::Mutex* mutex) : mutex_(mutex) { __tsan_release(mutex_); }
  ~Waiting() { __tsan_acquire(mutex_); }

 private:
  absl::Mutex* mutex_;
};

}  // namespace

void absl::Mutex::Lock() {
  static const auto real = Real<void(Mutex*)>();
  real(this);
  __tsan_acquire(this);
}

bool absl::Mutex::TryLock() {
  static const auto real = Real<bool(Mutex*)>();
  const bool locked = real(this);
  if (locked) __tsan_acquire(this);
  return locked;
}

void absl::Mutex::Unlock() {
  static const auto real = Real<void(Mutex*)>();
  __tsan_release(this);
  real(this);
}

void absl::Mutex::ReaderLock() {
  static const auto real = Real<void(Mutex*)>();
  real(this);
  __tsan_acquire(this);
}

void absl::Mutex::ReaderUnlock() {
  static const auto real = Real<void(Mutex*)>();
  __tsan_release(this);
  real(this);
}

void absl::Mutex::LockWhen(const Condition& cond) {
  Lock();
  AwaitWithTimeout(cond, InfiniteDuration());
}

bool absl::Mutex::AwaitWithTimeout(const Condition& cond, Duration timeout) {
  return AwaitWithDeadline(cond, Now() + timeout);
}

bool absl::Mutex::AwaitWithDeadline(const Condition& cond, Time deadline) {
  static const auto real = Real<bool(Mutex*, const Condition&, Time)>();
  LockedCondition locked = {this, &cond};
  const Waiting waiting(this);
  return real(this, Condition(&LockedCondition::Eval, &locked), deadline);
}

void absl::CondVar::Wait(Mutex* mu) {
  static const auto real = Real<void(CondVar*, Mutex*)>();
  const Waiting waiting(mu);
  real(this, mu);
}

bool absl::CondVar::WaitWithDeadline(Mutex* mu, Time deadline) {
  static const auto real = Real<bool(CondVar*, Mutex*, Time)>();
  const Waiting waiting(mu);
  return real(this, mu, deadline);
}

bool absl::CondVar::WaitWithTimeout(Mutex* mu, Duration timeout) {
  static const auto real = Real<bool(CondVar*, Mutex*, Duration)>();
  const Waiting waiting(mu);
  return real(this, mu, timeout);
}
