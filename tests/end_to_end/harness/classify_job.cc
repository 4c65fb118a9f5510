#include "tests/end_to_end/harness/classify_job.h"

#include <initializer_list>
#include <random>
#include <string>

namespace gradsum::test {
namespace {

constexpr int kSide = 28;
constexpr int kClasses = 4;

std::string IdxHeader(std::initializer_list<int> shape) {
  std::string header = {0, 0, 8, static_cast<char>(shape.size())};
  for (const unsigned size : shape) {
    for (const unsigned shift : {24, 16, 8, 0}) header.push_back(static_cast<char>(size >> shift));
  }
  return header;
}

// Each class is a bright band of rows, on noise.
void WriteSplit(const ScratchDir& dir, const std::string& prefix, int count) {
  std::mt19937 random(count);
  std::string images = IdxHeader({count, kSide, kSide});
  std::string labels = IdxHeader({count});
  for (int image = 0; image < count; ++image) {
    const int label = image % kClasses;
    labels.push_back(static_cast<char>(label));
    for (int pixel = 0; pixel < kSide * kSide; ++pixel) {
      const bool in_band = pixel / kSide / (kSide / kClasses) == label;
      images.push_back(static_cast<char>(random() % 50 + (in_band ? 200 : 0)));
    }
  }
  dir.Write(prefix + "-images-idx3-ubyte", images);
  dir.Write(prefix + "-labels-idx1-ubyte", labels);
}

}  // namespace

std::filesystem::path WriteClassifyJob(const ScratchDir& dir, const std::filesystem::path& folder) {
  WriteSplit(dir, folder / "data/train", kClassifyTrainImages);
  WriteSplit(dir, folder / "data/t10k", kClassifyEvalImages);
  return dir.Write(folder / "job.yaml",
                   "task: classify\n"
                   "args: {model: mlp, data: data}\n"
                   "batch_size: 32\n"
                   "optimizer: {name: adamw, lr: 1e-3}\n"
                   "epochs: " +
                       std::to_string(kClassifyEpochs) + "\n");
}

}  // namespace gradsum::test
