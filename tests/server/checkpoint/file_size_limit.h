#pragma once

#include <sys/resource.h>

#include <csignal>

namespace gradsum::test {

// Stands in for a full disk: while it lives, a write beyond `bytes` into any file fails.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) {
    getrlimit(RLIMIT_FSIZE, &usual_);
    const rlimit tight = {.rlim_cur = bytes, .rlim_max = usual_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &tight);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &usual_);
    std::signal(SIGXFSZ, usual_handler_);
  }

 private:
  rlimit usual_{};
  void (*usual_handler_)(int) = std::signal(SIGXFSZ, SIG_IGN);
};

}  // namespace gradsum::test
