#pragma once

#include <filesystem>
#include <string>

namespace gradsum::test {

// A new empty folder, removed with its contents on destruction.
class ScratchDir {
 public:
  ScratchDir();
  ScratchDir(const ScratchDir&) = delete;
  ScratchDir& operator=(const ScratchDir&) = delete;
  ~ScratchDir();

  const std::filesystem::path& path() const { return path_; }

  // Writes a file below this folder, with any folders it needs, and returns its path.
  std::filesystem::path Write(const std::filesystem::path& name, const std::string& bytes) const;

 private:
  std::filesystem::path path_;
};

// Empty if there is no such file.
std::string ReadFile(const std::filesystem::path& path);

}  // namespace gradsum::test
