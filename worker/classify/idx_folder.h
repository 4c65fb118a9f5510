#pragma once

#include <filesystem>
#include <optional>

#include "worker/classify/labelled_images.h"

namespace gradsum {

struct IdxFolder {
  LabelledImages train;
  // Has the training set's image shape, and no label beyond its classes.
  std::optional<LabelledImages> eval;
};

// Reads a data set laid out like MNIST; docs/classify.md lists the file names. Throws an InputError
// that names the file and the cause.
IdxFolder ReadIdxFolder(const std::filesystem::path& folder);

}  // namespace gradsum
