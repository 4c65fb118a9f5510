#pragma once

#include <unistd.h>

#include <climits>
#include <string>

namespace gradsum {

inline std::string HostName() {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  return name;
}

}  // namespace gradsum
