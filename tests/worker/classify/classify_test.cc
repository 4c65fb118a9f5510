#include "worker/classify/classify.h"

#include <array>
#include <cmath>
#include <future>
#include <numeric>

#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/nn/module.h>

#include "gradsum/v1/job.pb.h"
#include "tests/support/scratch_dir.h"
#include "tests/worker/classify/idx_bytes.h"
#include "tests/worker/classify/image_bytes.h"
#include "worker/task/task.h"

namespace gradsum {
namespace {

using test::IdxBytes;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Optional;
using ::testing::Pair;
using ::testing::ThrowsMessage;

using Shapes = std::map<std::string, std::vector<int64_t>>;

Shapes ParameterShapes(const torch::nn::Module& model) {
  Shapes shapes;
  for (const auto& item : model.named_parameters()) shapes[item.key()] = item->sizes().vec();
  return shapes;
}

Batch WholeSplit(Task& task, Split split) {
  const std::unique_ptr<Dataset> data = task.Data(split);
  std::vector<Sample> samples(data->Size());
  for (int64_t i = 0; i < data->Size(); ++i) samples[i] = data->Get(i, /*seed=*/0);
  return task.Collate(samples);
}

void SetParameter(torch::nn::Module& model, const std::string& name,
                  const std::vector<float>& values) {
  const at::Tensor parameter = model.named_parameters()[name].detach();
  parameter.copy_(at::tensor(at::ArrayRef(values)).view_as(parameter));
}

double Total(const Terms& terms, const std::string& name) {
  return std::get<Mean>(terms.at(name)).total.tensor().item<double>();
}

class ClassifyTest : public ::testing::Test {
 protected:
  void WriteSplit(const std::string& split, const std::vector<uint32_t>& shape,
                  const std::vector<uint8_t>& pixels, const std::vector<uint8_t>& labels) {
    dir_.Write("data/" + split + "-images-idx3-ubyte", IdxBytes(shape, pixels));
    dir_.Write("data/" + split + "-labels-idx1-ubyte", IdxBytes({shape[0]}, labels));
  }

  // Two images, of the classes 0 and 9.
  void WriteTrainingSet(uint32_t height, uint32_t width, uint32_t channels) {
    std::vector<uint8_t> pixels(2 * height * width * channels);
    std::iota(pixels.begin(), pixels.end(), 0);
    WriteSplit("train", {2, height, width, channels}, pixels, {0, 9});
  }

  // The same two images, a PNG and a JPEG, in both splits.
  void WriteImageFolder() {
    for (const std::string split : {"data/train", "data/val"}) {
      dir_.Write(split + "/a/1.png",
                 test::PngBytes({.height = 30, .width = 40, .values = test::Noise(30, 40)}));
      dir_.Write(split + "/b/1.JPG",
                 test::JpegBytes({.height = 40, .width = 30, .values = test::Noise(40, 30)}));
    }
  }

  std::unique_ptr<Task> MakeTask(const std::string& args) {
    v1::Job job;
    job.set_folder(dir_.path().string());
    job.set_args_json(R"({"data": "data", )" + args + "}");
    TaskRegistry tasks;
    AddClassify(tasks);
    return tasks.factories().at("classify")(TaskArgs(job));
  }

  test::ScratchDir dir_;
};

TEST_F(ClassifyTest, TheMlpHasTheDocumentedParameters) {
  WriteTrainingSet(28, 28, 1);
  const Shapes expected = {{"fc1.weight", {256, 784}}, {"fc1.bias", {256}},
                           {"fc2.weight", {128, 256}}, {"fc2.bias", {128}},
                           {"fc3.weight", {100, 128}}, {"fc3.bias", {100}},
                           {"fc4.weight", {10, 100}},  {"fc4.bias", {10}}};
  EXPECT_EQ(ParameterShapes(*MakeTask(R"("model": "mlp")")->Model()), expected);
}

TEST_F(ClassifyTest, TheCnnHasTheDocumentedParameters) {
  WriteTrainingSet(28, 28, 1);
  const Shapes expected = {{"conv1.weight", {32, 1, 3, 3}},  {"conv1.bias", {32}},
                           {"conv2.weight", {64, 32, 3, 3}}, {"conv2.bias", {64}},
                           {"fc1.weight", {256, 3136}},      {"fc1.bias", {256}},
                           {"fc2.weight", {10, 256}},        {"fc2.bias", {10}}};
  EXPECT_EQ(ParameterShapes(*MakeTask(R"("model": "cnn")")->Model()), expected);
}

TEST_F(ClassifyTest, BothModelsTrainOnImagesOfAnyShape) {
  for (const auto& [height, width, channels] : {std::array{1, 1, 1}, {5, 10, 3}, {8, 3, 2}}) {
    WriteTrainingSet(height, width, channels);
    for (const char* args : {R"("model": "mlp")", R"("model": "cnn")"}) {
      const auto task = MakeTask(args);
      const auto model = task->Model();
      const Output output = task->Step(*model, WholeSplit(*task, Split::kTrain));
      std::get<Mean>(output.losses.at("cross_entropy")).total.tensor().backward();
      for (const auto& item : model->named_parameters()) {
        EXPECT_GT(item->grad().abs().sum().item<float>(), 0) << args << " " << item.key();
      }
    }
  }
}

TEST_F(ClassifyTest, SumsLossAndHitsOverPixelsNormalisedAsInTraining) {
  // Mean 20 and deviation 10, so the evaluation images become (-2, 1), (3, 0) and (0, 2).
  WriteSplit("train", {2, 1, 2}, {10, 30, 30, 10}, {0, 1});
  WriteSplit("t10k", {3, 1, 2}, {0, 30, 50, 20, 20, 40}, {1, 0, 0});
  const auto task = MakeTask(R"("model": "mlp", "hidden": [2])");
  const auto model = task->Model();
  SetParameter(*model, "fc1.weight", {1, 0, 0, 1});
  SetParameter(*model, "fc1.bias", {0, 0});
  SetParameter(*model, "fc2.weight", {1, 0, 0, 1});
  SetParameter(*model, "fc2.bias", {-5, -5});

  const Batch batch = WholeSplit(*task, Split::kEval);
  const Output output = task->Step(*model, batch);
  // After the ReLU, the right class leads by 1, 3 and -2.
  EXPECT_NEAR(Total(output.losses, "cross_entropy"),
              std::log1p(std::exp(-1)) + std::log1p(std::exp(-3)) + std::log1p(std::exp(2)), 1e-5);
  EXPECT_EQ(Total(output.metrics, "accuracy"), 2);
  EXPECT_EQ(std::get<Mean>(output.losses.at("cross_entropy")).count.plain(), 3);
  EXPECT_EQ(std::get<Mean>(output.metrics.at("accuracy")).count.plain(), 3);
  EXPECT_THAT(task->Counts(batch), Optional(ElementsAre(Pair("cross_entropy", 3))));
}

TEST_F(ClassifyTest, ModelsSeeChannelsFirst) {
  // Each image is (-1, -1, 1, 1) by channel, but (-1, 1, -1, 1) as stored.
  WriteSplit("train", {2, 1, 2, 2}, {10, 30, 10, 30, 10, 30, 10, 30}, {1, 1});
  const auto task = MakeTask(R"("model": "mlp", "hidden": [])");
  const auto model = task->Model();
  SetParameter(*model, "fc1.weight", {0, 1, 0, 0, 0, 0, 1, 0});
  SetParameter(*model, "fc1.bias", {0, 0});
  EXPECT_EQ(Total(task->Step(*model, WholeSplit(*task, Split::kTrain)).metrics, "accuracy"), 2);
}

TEST_F(ClassifyTest, HasNoEvaluationWithoutItsFiles) {
  WriteTrainingSet(2, 2, 1);
  EXPECT_EQ(MakeTask(R"("model": "mlp")")->Data(Split::kEval), nullptr);
}

TEST_F(ClassifyTest, TheFingerprintFollowsTheContentsNotTheCompression) {
  const auto fingerprint = [&] {
    return MakeTask(R"("model": "mlp")")->Data(Split::kTrain)->Fingerprint();
  };
  WriteSplit("train", {1, 1, 2}, {1, 2}, {0});
  const uint64_t plain = fingerprint();
  dir_.Write("data/train-images-idx3-ubyte", test::Gzipped(IdxBytes({1, 1, 2}, {1, 2})));
  EXPECT_EQ(fingerprint(), plain);
  WriteSplit("train", {1, 1, 2}, {1, 3}, {0});
  EXPECT_NE(fingerprint(), plain);
}

TEST_F(ClassifyTest, TheResNetsHaveTorchvisionsParameterCounts) {
  WriteImageFolder();
  for (const auto& [name, expected] : std::map<std::string, int64_t>{
           {"resnet18", 11'689'512}, {"resnet34", 21'797'672}, {"resnet50", 25'557'032}}) {
    const auto model = MakeTask(R"("classes": 1000, "model": ")" + name + '"')->Model();
    int64_t count = 0;
    for (const at::Tensor& parameter : model->parameters()) count += parameter.numel();
    EXPECT_EQ(count, expected) << name;
    EXPECT_TRUE(model->named_buffers().contains("layer2.0.downsample.1.num_batches_tracked"));
  }
}

TEST_F(ClassifyTest, AResNetSeesGreyAsThreeEqualChannels) {
  WriteSplit("train", {2, 1, 2}, {10, 30, 50, 20}, {0, 1});
  const auto grey = MakeTask(R"("model": "resnet18")");
  WriteSplit("train", {2, 1, 2, 3}, {10, 10, 10, 30, 30, 30, 50, 50, 50, 20, 20, 20}, {0, 1});
  const auto colour = MakeTask(R"("model": "resnet18")");
  const auto model = grey->Model();
  const auto loss = [&](Task& task) {
    return Total(task.Step(*model, WholeSplit(task, Split::kTrain)).losses, "cross_entropy");
  };
  EXPECT_NEAR(loss(*grey), loss(*colour), 1e-5);
}

TEST_F(ClassifyTest, NormalisesImageFoldersAsForImageNet) {
  dir_.Write("data/train/a/1.png", test::PngBytes({.values = {255, 0, 51}}));
  const auto task = MakeTask(R"("model": "mlp", "hidden": [], "image_size": 1, "classes": 3)");
  const auto model = task->Model();
  SetParameter(*model, "fc1.weight", {1, 0, 0, 0, 1, 0, 0, 0, 1});
  SetParameter(*model, "fc1.bias", {0, 0, 0});
  const double red = (1 - 0.485) / 0.229;
  const double green = (0 - 0.456) / 0.224;
  const double blue = (0.2 - 0.406) / 0.225;
  EXPECT_NEAR(Total(task->Step(*model, WholeSplit(*task, Split::kTrain)).losses, "cross_entropy"),
              std::log(std::exp(red) + std::exp(green) + std::exp(blue)) - red, 1e-6);
}

TEST_F(ClassifyTest, AugmentsOnlyTrainingImagesAndOnlyFromTheSeed) {
  WriteImageFolder();
  const auto image = [&](const std::string& args, Split split, uint64_t seed) {
    return MakeTask(R"("model": "cnn")" + args)->Data(split)->Get(0, seed).at("image");
  };
  const at::Tensor augmented = image("", Split::kTrain, 1);
  EXPECT_THAT(augmented.sizes(), ElementsAre(224, 224, 3));
  EXPECT_TRUE(image("", Split::kTrain, 1).equal(augmented));
  EXPECT_FALSE(image("", Split::kTrain, 2).equal(augmented));
  const at::Tensor central = image("", Split::kEval, 1);
  EXPECT_TRUE(image("", Split::kEval, 2).equal(central));
  EXPECT_TRUE(image(R"(, "augment": false)", Split::kTrain, 3).equal(central));
}

TEST_F(ClassifyTest, LoadsTheSameImagesOnSeveralThreadsAtOnce) {
  WriteImageFolder();
  const auto data = MakeTask(R"("model": "cnn", "image_size": 16)")->Data(Split::kTrain);
  const auto load = [&] {
    std::vector<Sample> samples(200);
    for (int i = 0; i < 200; ++i) samples[i] = data->Get(i % 2, /*seed=*/i);
    return samples;
  };
  const at::Tensor alone = StackSamples(load())["image"];
  std::array<std::future<std::vector<Sample>>, 4> loaders;
  for (auto& loader : loaders) loader = std::async(std::launch::async, load);
  for (auto& loader : loaders) EXPECT_TRUE(StackSamples(loader.get())["image"].equal(alone));
}

TEST_F(ClassifyTest, RefusesArgumentsThatDoNotFitTheData) {
  const auto expect_refused = [&](const std::string& args, const std::string& message) {
    EXPECT_THAT([&] { MakeTask(args); }, ThrowsMessage<InputError>(HasSubstr(message)));
  };
  WriteTrainingSet(2, 2, 2);
  expect_refused(R"("model": "resnet18")", "args.model needs images of 1 or 3 channels, not 2");
  expect_refused(R"("model": "cnn", "classes": 9)", "args.classes is 9, but the data has 10");
  expect_refused(R"("model": "cnn", "augment": true)", "args.augment applies only to image");
  WriteImageFolder();
  expect_refused(R"("model": "cnn", "image_size": 0)", "args.image_size must be from 1 to 4096");
}

TEST_F(ClassifyTest, RefusesBadArgumentsBeforeReadingData) {
  for (const auto& [args, message] : std::map<std::string, std::string>{
           {R"("model": "vgg")", "args.model"},
           {R"("modle": "mlp")", "modle"},
           {R"("model": "cnn", "hidden": [8])", "args.hidden applies only to model mlp"},
           {R"("model": "mlp", "hidden": [8, 0])", "args.hidden must hold widths of at least 1"}}) {
    EXPECT_THAT([&] { MakeTask(args); }, ThrowsMessage<InputError>(HasSubstr(message)));
  }
}

}  // namespace
}  // namespace gradsum
