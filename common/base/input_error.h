#pragma once

#include <stdexcept>

namespace gradsum {

// Task code reports errors as LibTorch does, by throwing. This one marks a mistake in the job or
// its data: the user sees the message alone, and the job exits 2.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace gradsum
