#include "worker/task/state_codec.h"

#include <cmath>
#include <set>
#include <utility>

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <c10/core/GradMode.h>
#include <nlohmann/json.hpp>

#include "common/base/input_error.h"
#include "common/tensor/dtype.h"

namespace gradsum {
namespace {

using Json = nlohmann::json;

class Saver final : public StateCodec {
 public:
  explicit Saver(c10::Device device) : device_(device) {}

  TaskState Finish() { return {tree_.empty() ? "" : tree_.dump(), std::move(tensors_)}; }

 private:
  int64_t VisitInteger(const std::string& name, int64_t value) override {
    Put(name, value);
    return value;
  }

  // JSON has no infinities and no NaN.
  double VisitReal(const std::string& name, double value) override {
    Put(name, std::isfinite(value) ? Json(value) : Json(absl::StrCat(value)));
    return value;
  }

  size_t VisitSize(const std::string& name, size_t size) override {
    Put(name, size);
    return size;
  }

  // Escaped, since JSON holds only UTF-8.
  void VisitString(const std::string& name, std::string& value) override {
    Put(name, absl::CEscape(value));
  }

  void VisitTensor(const std::string& name, at::Tensor& value) override {
    VisitInPlace(name, value);
  }

  void VisitInPlace(const std::string& name, const at::Tensor& value) override {
    if (!value.defined()) return Put(name, nullptr);
    if (value.layout() != at::kStrided || ToDtype(value.scalar_type()) == v1::DTYPE_UNSPECIFIED) {
      throw InputError(c10::str("the state \"", prefix_, name, "\" is a ", value.toString(),
                                " tensor, which a checkpoint can't hold; keep it dense and in a "
                                "dtype that a model may have"));
    }
    Json entry = {{"tensor", tensors_.size()}, {"on_device", value.device() == device_}};
    // The strides decide the order of a sum, and so its last bits.
    if (!value.is_contiguous() && value.is_non_overlapping_and_dense()) {
      entry["strides"] = value.strides().vec();
    }
    Put(name, std::move(entry));
    tensors_.push_back(value.detach().resolve_conj().resolve_neg().contiguous());
  }

  void Put(const std::string& name, Json value) {
    if (!tree_.emplace(prefix_ + name, std::move(value)).second) {
      throw InputError(absl::StrCat("the state \"", prefix_, name, "\" is added twice"));
    }
  }

  const c10::Device device_;
  Json tree_ = Json::object();
  std::vector<at::Tensor> tensors_;
};

class Loader final : public StateCodec {
 public:
  Loader(TaskState state, c10::Device device, const std::vector<at::Tensor>& model)
      : device_(device),
        tree_(Json::parse(state.tree, nullptr, /*allow_exceptions=*/false)),
        tensors_(std::move(state.tensors)) {
    for (const at::Tensor& tensor : model) {
      if (tensor.has_storage()) taken_.insert(tensor.const_data_ptr());
    }
  }

 private:
  int64_t VisitInteger(const std::string& name, int64_t /*value*/) override {
    const Json& stored = Find(name);
    Require(stored.is_number_integer(), name, "an integer");
    return stored.get<int64_t>();
  }

  double VisitReal(const std::string& name, double value) override {
    const Json& stored = Find(name);
    if (stored.is_number()) return stored.get<double>();
    Require(stored.is_string() && absl::SimpleAtod(stored.get<std::string>(), &value), name,
            "a number");
    return value;
  }

  size_t VisitSize(const std::string& name, size_t /*size*/) override {
    const Json& stored = Find(name);
    // Each element has an entry of its own.
    Require(stored.is_number_unsigned() && stored.get<size_t>() < tree_.size(), name, "a vector");
    return stored.get<size_t>();
  }

  void VisitString(const std::string& name, std::string& value) override {
    const Json& stored = Find(name);
    Require(stored.is_string() && absl::CUnescape(stored.get<std::string>(), &value), name,
            "a string");
  }

  void VisitTensor(const std::string& name, at::Tensor& value) override {
    const Json& entry = Find(name);
    if (entry.is_null()) return value.reset();
    const at::Tensor& stored = FindTensor(name);
    // In place where possible, so that other handles of the tensor see the values too. Fields that
    // began as one tensor may have parted since, so no memory is written twice.
    if (Fits(value, stored) && value.is_non_overlapping_and_dense() &&
        taken_.insert(value.const_data_ptr()).second) {
      value.copy_(stored);
      return;
    }
    const c10::Device home = entry.value("on_device", true) ? device_ : c10::Device(at::kCPU);
    const auto options = stored.options().device(value.defined() ? value.device() : home);
    if (!entry.contains("strides")) {
      value = stored.to(options);
      return;
    }
    const auto strides = entry["strides"].get<std::vector<int64_t>>();
    // As a view of `stored`, the strides are checked against its size.
    Require(stored.as_strided(stored.sizes(), strides).is_non_overlapping_and_dense(), name,
            "a dense tensor");
    value = stored.new_empty_strided(stored.sizes(), strides, options).copy_(stored);
  }

  void VisitInPlace(const std::string& name, const at::Tensor& value) override {
    const at::Tensor& stored = FindTensor(name);
    Require(Fits(value, stored), name,
            c10::str("a ", value.scalar_type(), " tensor of shape ", value.sizes()));
    value.copy_(stored);
  }

  static bool Fits(const at::Tensor& value, const at::Tensor& stored) {
    return value.defined() && value.layout() == at::kStrided && value.sizes() == stored.sizes() &&
           value.scalar_type() == stored.scalar_type();
  }

  const Json& Find(const std::string& name) const {
    const auto found = tree_.find(prefix_ + name);
    Require(found != tree_.end(), name, "there");
    return *found;
  }

  const at::Tensor& FindTensor(const std::string& name) const {
    const Json& entry = Find(name);
    const auto index = entry.find("tensor");
    Require(index != entry.end() && index->is_number_unsigned() &&
                index->get<size_t>() < tensors_.size(),
            name, "a tensor");
    return tensors_[index->get<size_t>()];
  }

  void Require(bool holds, const std::string& name, const std::string& expected) const {
    if (holds) return;
    throw InputError(absl::StrCat("the run's state doesn't fit the task: \"", prefix_, name,
                                  "\" is not ", expected,
                                  ". Use the task that the run began with, or start a new run"));
  }

  const c10::Device device_;
  const Json tree_;
  const std::vector<at::Tensor> tensors_;
  std::set<const void*> taken_;
};

}  // namespace

void StateCodec::Within(const std::string& name, absl::FunctionRef<void()> add) {
  std::string outer = std::exchange(prefix_, absl::StrCat(prefix_, name, "/"));
  add();
  prefix_ = std::move(outer);
}

TaskState SaveFields(c10::Device device, AddFields add) {
  Saver saver(device);
  add(saver);
  return saver.Finish();
}

void LoadFields(TaskState state, c10::Device device, const std::vector<at::Tensor>& model,
                AddFields add) {
  const c10::NoGradGuard no_grad;
  Loader loader(std::move(state), device, model);
  add(loader);
}

}  // namespace gradsum
