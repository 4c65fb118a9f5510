#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "common/config/task_args.h"
#include "worker/classify/rgb_image.h"
#include "worker/task/data.h"

namespace gradsum {

// What the task needs from a data folder of either kind. Samples have the fields "image", uint8 of
// shape [height, width, channel], and "label".
struct ClassifyData {
  ImageShape shape;
  int64_t classes = 0;
  // What to normalise with: one value for each channel, on the scale of 0 to 255.
  std::vector<double> mean;
  std::vector<double> deviation;
  std::map<Split, std::function<std::unique_ptr<Dataset>()>> splits;
};

// Reads the arguments `data`, `image_size` and `augment`. Throws InputError.
ClassifyData OpenClassifyData(const TaskArgs& args);

}  // namespace gradsum
