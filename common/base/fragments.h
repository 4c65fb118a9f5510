#pragma once

#include <algorithm>
#include <cstddef>

#include <absl/container/inlined_vector.h>

#include "common/base/bytes.h"

namespace gradsum {

// A run of bytes as the network has left it: in pieces of any size and alignment.
class Fragments {
 public:
  Fragments() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): whole bytes are one fragment.
  Fragments(Bytes whole) { Append(whole); }

  void Append(Bytes fragment) {
    if (!fragment.empty()) fragments_.push_back(fragment);
    bytes_ += fragment.size();
  }

  // `target` has room for all of them.
  void CopyTo(std::byte* target) const {
    for (const Bytes fragment : fragments_) {
      target = std::copy_n(fragment.data(), fragment.size(), target);
    }
  }

  size_t bytes() const { return bytes_; }
  bool is_whole() const { return fragments_.size() == 1; }
  auto begin() const { return fragments_.begin(); }
  auto end() const { return fragments_.end(); }

 private:
  absl::InlinedVector<Bytes, 1> fragments_;
  size_t bytes_ = 0;
};

}  // namespace gradsum
