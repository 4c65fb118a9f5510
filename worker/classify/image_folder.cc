#include "worker/classify/image_folder.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <string_view>
#include <system_error>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/string_view.h>
#include <xxhash.h>

#include "worker/classify/refuse_file.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

// Those of torchvision's ImageFolder.
constexpr auto kExtensions = std::to_array<absl::string_view>(
    {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"});

bool IsImage(const fs::path& file) {
  const std::string extension = absl::AsciiStrToLower(file.extension().string());
  return std::ranges::count(kExtensions, extension) > 0;
}

std::string NoImages() { return "no images (" + absl::StrJoin(kExtensions, " ") + ")"; }

bool IsHidden(const fs::path& path) { return path.filename().native().starts_with('.'); }

std::vector<std::string> ClassNames(const fs::path& root) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
    if (!IsHidden(entry) && entry.is_directory()) names.push_back(entry.path().filename());
  }
  if (names.empty()) Refuse(root, "found no class folders; put each class's images in its own");
  std::ranges::sort(names);
  return names;
}

// A folder's own images come before those of its subfolders.
std::pair<std::string_view, std::string_view> FolderThenName(const ListedImage& image) {
  const std::string_view path = image.path;
  const size_t slash = path.rfind('/');
  return {path.substr(0, slash), path.substr(slash + 1)};
}

std::vector<ListedImage> ListClass(const fs::path& root, const std::string& name, int64_t label) {
  std::vector<ListedImage> images;
  fs::recursive_directory_iterator walk(root / name,
                                        fs::directory_options::follow_directory_symlink);
  for (; walk != fs::end(walk); ++walk) {
    if (IsHidden(*walk)) {
      walk.disable_recursion_pending();
    } else if (!walk->is_directory() && IsImage(*walk)) {
      images.push_back({.path = walk->path().lexically_relative(root),
                        .bytes = static_cast<int64_t>(walk->file_size()),
                        .label = label});
    }
  }
  std::ranges::sort(images, {}, FolderThenName);
  return images;
}

ImageList ListTrainingSplit(const fs::path& root, const std::vector<std::string>& classes) {
  ImageList list{.root = root};
  for (int64_t label = 0; label < std::ssize(classes); ++label) {
    std::vector<ListedImage> images = ListClass(root, classes[label], label);
    if (images.empty()) Refuse(root / classes[label], "this class has ", NoImages());
    std::ranges::move(images, std::back_inserter(list.images));
  }
  return list;
}

ImageList ListEvalSplit(const fs::path& root, const std::vector<std::string>& classes) {
  ImageList list{.root = root};
  for (const std::string& name : ClassNames(root)) {
    const auto found = std::ranges::find(classes, name);
    if (found == classes.end()) Refuse(root / name, "train/ has no class of this name");
    std::ranges::move(ListClass(root, name, found - classes.begin()),
                      std::back_inserter(list.images));
  }
  if (list.images.empty()) Refuse(root, "its class folders have ", NoImages());
  return list;
}

// A dangling link counts, so that listing it reports the real cause.
bool IsThere(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

}  // namespace

bool IsImageFolder(const fs::path& folder) { return IsThere(folder / "train"); }

ImageFolder ListImageFolder(const fs::path& folder) {
  try {
    ImageFolder data;
    data.classes = ClassNames(folder / "train");
    data.train = ListTrainingSplit(folder / "train", data.classes);
    if (IsThere(folder / "val")) data.eval = ListEvalSplit(folder / "val", data.classes);
    return data;
  } catch (const fs::filesystem_error& error) {
    Refuse(error.path1().empty() ? folder : error.path1(), "cannot read: ", error.code().message());
  }
}

uint64_t HashListing(const ImageList& list) {
  uint64_t hash = 0;
  for (const ListedImage& image : list.images) {
    const std::array numbers = {image.bytes, image.label};
    hash = XXH3_64bits_withSeed(image.path.data(), image.path.size(), hash);
    hash = XXH3_64bits_withSeed(numbers.data(), sizeof numbers, hash);
  }
  return hash;
}

}  // namespace gradsum
