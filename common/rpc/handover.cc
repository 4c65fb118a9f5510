#include "common/rpc/handover.h"

#include <poll.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <random>
#include <utility>

#include <absl/strings/str_cat.h>

#include "common/base/shared_memory.h"
#include "common/base/status.h"

namespace gradsum {
namespace {

constexpr int kPollMilliseconds = 200;

// The memory, and the shard's ends of the push and pull streams.
using Descriptors = std::array<int, 3>;

absl::Status Failure() { return absl::ErrnoToStatus(errno, "can't hand over shared memory"); }

UniqueFd NewSocket() {
  return UniqueFd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

// `call` is bind or connect. Whatever a peer gives as `name`, it can mean only a socket of
// gradsum's.
bool AtName(decltype(&connect) call, const UniqueFd& socket, const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  const size_t size = ("gradsum-" + name).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + size) == 0;
}

bool PeerIsThisUser(const UniqueFd& socket) {
  ucred peer = {};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

bool AwaitInput(const UniqueFd& socket, absl::FunctionRef<bool()> cancelled) {
  for (pollfd wait = {.fd = socket.get(), .events = POLLIN}; !cancelled();) {
    if (poll(&wait, 1, kPollMilliseconds) > 0) return true;
  }
  return false;
}

// One byte, and room for the descriptors that ride on it.
struct Parcel {
  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(Descriptors))] = {};
  msghdr message = {
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

}  // namespace

absl::StatusOr<HandoverSockets> HandOverMemory(const std::string& name, int memory) {
  const UniqueFd socket = NewSocket();
  if (!AtName(connect, socket, name)) return Failure();
  if (!PeerIsThisUser(socket)) return absl::PermissionDeniedError("the shard is another user's");
  HandoverSockets ours;
  HandoverSockets theirs;
  for (const auto stream : {&HandoverSockets::pushes, &HandoverSockets::pulls}) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return Failure();
    ours.*stream = UniqueFd(ends[0]);
    theirs.*stream = UniqueFd(ends[1]);
  }
  const Descriptors descriptors = {memory, theirs.pushes.get(), theirs.pulls.get()};
  Parcel parcel;
  cmsghdr* rights = CMSG_FIRSTHDR(&parcel.message);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof descriptors);
  std::memcpy(CMSG_DATA(rights), descriptors.data(), sizeof descriptors);
  if (sendmsg(socket.get(), &parcel.message, MSG_NOSIGNAL) != 1) return Failure();
  return ours;
}

absl::StatusOr<HandoverSocket> HandoverSocket::Listen() {
  std::random_device entropy;
  HandoverSocket handover;
  handover.name_ = absl::StrCat(entropy(), "-", entropy(), "-", entropy(), "-", entropy());
  handover.socket_ = NewSocket();
  if (!AtName(bind, handover.socket_, handover.name_) ||
      listen(handover.socket_.get(), SOMAXCONN) != 0) {
    return Failure();
  }
  return handover;
}

absl::StatusOr<HandoverSocket::Received> HandoverSocket::Receive(
    absl::FunctionRef<bool()> cancelled) const {
  while (AwaitInput(socket_, cancelled)) {
    const UniqueFd peer(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!peer.valid()) return Failure();
    if (!PeerIsThisUser(peer) || !AwaitInput(peer, cancelled)) continue;
    Parcel parcel;
    if (recvmsg(peer.get(), &parcel.message, MSG_CMSG_CLOEXEC) < 0) return Failure();
    const cmsghdr* rights = CMSG_FIRSTHDR(&parcel.message);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) continue;
    // `control` may have room for an extra descriptor, which has to be closed too.
    std::array<UniqueFd, 4> files;
    for (size_t i = 0; CMSG_LEN(i * sizeof(int)) < rights->cmsg_len; ++i) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + i * sizeof fd, sizeof fd);
      files.at(i) = UniqueFd(fd);
    }
    return Received{std::move(files[0]), {std::move(files[1]), std::move(files[2])}};
  }
  return absl::CancelledError("no worker came");
}

absl::StatusOr<UniqueFd> LockHandedMemory(const UniqueFd& memory) {
  // Opened again, since the handed descriptor shares its locks with the worker's.
  GRADSUM_ASSIGN_OR_RETURN(UniqueFd lock, OpenMemoryFile(PathOfMemoryFile(memory)));
  if (flock(lock.get(), LOCK_SH) != 0) return absl::ErrnoToStatus(errno, "flock");
  return lock;
}

absl::Status AwaitMemoryReturned(int memory) {
  const bool returned = flock(memory, LOCK_EX) == 0 && flock(memory, LOCK_UN) == 0;
  return returned ? absl::OkStatus() : absl::ErrnoToStatus(errno, "flock");
}

}  // namespace gradsum
