#pragma once

#include <vector>

// Compiles plain loops once for each instruction set, to be chosen from at run time. A file that
// does so needs gradsum_vectorise in its CMakeLists.txt.

namespace gradsum {

// In each set, Run<Loop> is a function like Loop.
struct Portable {
  static constexpr const char* kName = "portable";
  template <auto kLoop, typename... Arguments>
  [[gnu::flatten]] static void Run(Arguments... arguments) {
    kLoop(arguments...);
  }
};

#ifdef __x86_64__
struct Avx2 {
  static constexpr const char* kName = "avx2";
  template <auto kLoop, typename... Arguments>
  [[gnu::flatten, gnu::target("avx2")]] static void Run(Arguments... arguments) {
    kLoop(arguments...);
  }
};

struct Avx512 {
  static constexpr const char* kName = "avx512";
  template <auto kLoop, typename... Arguments>
  [[gnu::flatten, gnu::target("avx512bw")]] static void Run(Arguments... arguments) {
    kLoop(arguments...);
  }
};
#endif

// Calls `make` with each set that this processor has, fastest first, and lists the results.
template <typename Make>
auto ForEachInstructionSet(Make make) {
  std::vector<decltype(make(Portable()))> made;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) made.push_back(make(Avx512()));
  if (__builtin_cpu_supports("avx2")) made.push_back(make(Avx2()));
#endif
  made.push_back(make(Portable()));
  return made;
}

}  // namespace gradsum
