#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace gradsum {

struct ListedImage {
  // Below the list's root. Not a std::filesystem::path, which is several times the size.
  std::string path;
  int64_t bytes = 0;
  int64_t label = 0;
};

// One split, in the order of torchvision's ImageFolder. Never empty.
struct ImageList {
  std::filesystem::path root;
  std::vector<ListedImage> images;
};

struct ImageFolder {
  // Sorted. A label is an index into this list, in both splits.
  std::vector<std::string> classes;
  ImageList train;
  std::optional<ImageList> eval;
};

bool IsImageFolder(const std::filesystem::path& folder);

// Lists train/ and any val/, and opens no image. Throws an InputError that names the path and the
// cause.
ImageFolder ListImageFolder(const std::filesystem::path& folder);

// Hashes everything but the root, which may differ between workers.
uint64_t HashListing(const ImageList& list);

}  // namespace gradsum
