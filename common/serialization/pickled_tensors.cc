#include "common/serialization/pickled_tensors.h"

#include <algorithm>

#include "common/base/input_error.h"
#include "common/serialization/name_list.h"

namespace gradsum {
namespace {

using Kind = PickleValue::Kind;

// Bounds the search, as a pickle may hold cycles.
constexpr int kDeepestNesting = 4;
constexpr size_t kMostDimensions = 64;
constexpr size_t kMostKeysListed = 20;
// How PyTorch 0.4 pickles a parameter.
constexpr std::string_view kOldParameter = "torch.nn.parameter.Parameter";

bool IsTensor(const PickleValue& value) {
  return value.kind == Kind::kCall &&
         (value.text.starts_with("torch._utils._rebuild_") ||
          value.text == "torch._tensor._rebuild_from_type_v2" || value.text == kOldParameter);
}

bool IsModule(const PickleValue& value) {
  return value.state != nullptr && value.state->Find("_modules") != nullptr;
}

bool IsDictOfTensors(const PickleValue& value) {
  bool has_tensor = false;
  for (const auto& [key, item] : value.entries) {
    if (key->kind != Kind::kString) return false;
    if (key->text.ends_with("_extra_state")) continue;
    if (!IsTensor(*item)) return false;
    has_tensor = true;
  }
  return has_tensor;
}

[[noreturn]] void RefuseModule(const PickleValue& module) {
  // The old format has a persistent id in place of the class's name.
  const std::string name = module.text.empty() ? "" : " (" + std::string(module.text) + ")";
  throw InputError("it holds a whole pickled model" + name +
                   ", and loading that would run code. Save its weights alone, with "
                   "torch.save(model.state_dict(), FILE)");
}

const PickleValue* FindNested(const PickleValue& root, std::string_view key) {
  for (const PickleValue* value = &root; value != nullptr;) {
    if (const PickleValue* whole = value->Find(key)) return whole;
    const size_t dot = key.find('.');
    if (dot == std::string_view::npos) break;
    value = value->Find(key.substr(0, dot));
    key.remove_prefix(dot + 1);
  }
  return nullptr;
}

[[noreturn]] void RefuseSeveral(std::vector<std::string> keys, const std::string& outer_keys) {
  for (std::string& key : keys) key.insert(0, outer_keys);
  throw InputError("it holds several dicts of tensors (" + ListNames(keys, kMostKeysListed) +
                   "). Name one, as in init: {path: FILE, key: " + keys[0] +
                   "}. For eval or export, save that one in a file of its own");
}

// `outer_keys` lead from the root to `value`, and each ends in a dot.
const PickleValue* FindStateDict(const PickleValue& value, const std::string& outer_keys,
                                 int depth) {
  if (IsModule(value)) RefuseModule(value);
  if (IsDictOfTensors(value)) return &value;
  for (const char* key : {"state_dict", "model", "model_state_dict"}) {
    const PickleValue* inner = value.Find(key);
    if (inner != nullptr && !inner->entries.empty() && depth < kDeepestNesting) {
      return FindStateDict(*inner, outer_keys + key + ".", depth + 1);
    }
  }
  std::vector<std::string> candidates;
  for (const auto& [key, item] : value.entries) {
    if (key->kind == Kind::kString && IsDictOfTensors(*item)) candidates.emplace_back(key->text);
  }
  if (candidates.size() == 1) return value.Find(candidates[0]);
  if (candidates.size() > 1) RefuseSeveral(candidates, outer_keys);
  for (const auto& [key, item] : value.entries) {
    if (IsModule(*item)) RefuseModule(*item);
  }
  // Weights with a few notes, such as the epoch, among them.
  for (const auto& [key, item] : value.entries) {
    if (key->kind == Kind::kString && IsTensor(*item)) return &value;
  }
  throw InputError(
      "it holds no dict of tensors. Write it with torch.save(model.state_dict(), FILE)");
}

class TensorDecoder {
 public:
  explicit TensorDecoder(std::string_view name) : name_(name) {}

  PickledTensor Decode(std::string_view function, const PickleValue& arguments, int depth) const {
    if (depth > kDeepestNesting) Malformed();
    if (function.starts_with("torch._utils._rebuild_parameter") || function == kOldParameter) {
      const PickleValue& data = Item(arguments, 0, Kind::kCall);
      return Decode(data.text, *data.arguments, depth + 1);
    }
    // A subclass of Tensor, or a tensor with attributes.
    if (function == "torch._tensor._rebuild_from_type_v2") {
      return Decode(Item(arguments, 0, Kind::kGlobal).text, Item(arguments, 2, Kind::kSequence),
                    depth + 1);
    }
    // A seventh argument marks a view that is lazily negated or conjugated.
    const bool is_dense =
        function == "torch._utils._rebuild_tensor_v2" || function == "torch._utils._rebuild_tensor";
    if (!is_dense || arguments.items.size() > 6) {
      throw InputError("\"" + name_ + "\" is no dense tensor of a supported dtype (it needs " +
                       std::string(function) + "). Convert it before saving");
    }
    // ("storage", class, key, device, size). The device makes no difference to the bytes.
    const PickleValue& storage = *Item(arguments, 0, Kind::kPersistentId).arguments;
    const std::string_view storage_class = Item(storage, 1, Kind::kGlobal).text;
    PickledTensor tensor = {
        .name = name_,
        .storage_class = std::string(storage_class.substr(storage_class.rfind('.') + 1)),
        .storage_key = std::string(Item(storage, 2, Kind::kString).text),
        .offset = Size(arguments, 1),
        .shape = Sizes(Item(arguments, 2, Kind::kSequence)),
        .strides = Sizes(Item(arguments, 3, Kind::kSequence))};
    if (tensor.shape.size() != tensor.strides.size()) Malformed();
    // Before PyTorch 0.4.1 a storage could be a part of another: (key, offset, size).
    if (storage.items.size() > 5 && storage.items[5]->kind == Kind::kSequence &&
        __builtin_add_overflow(tensor.offset, Size(*storage.items[5], 1), &tensor.offset)) {
      Malformed();
    }
    return tensor;
  }

 private:
  [[noreturn]] void Malformed() const {
    throw InputError("its description of \"" + name_ + "\" is damaged");
  }

  const PickleValue& Item(const PickleValue& tuple, size_t index, Kind kind) const {
    if (index >= tuple.items.size() || tuple.items[index]->kind != kind) Malformed();
    return *tuple.items[index];
  }

  int64_t Size(const PickleValue& tuple, size_t index) const {
    const int64_t size = Item(tuple, index, Kind::kInteger).integer;
    if (size < 0) Malformed();
    return size;
  }

  std::vector<int64_t> Sizes(const PickleValue& tuple) const {
    if (tuple.items.size() > kMostDimensions) Malformed();
    std::vector<int64_t> sizes(tuple.items.size());
    for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = Size(tuple, i);
    return sizes;
  }

  std::string name_;
};

}  // namespace

std::vector<PickledTensor> FindPickledTensors(const PickleValue& root, const std::string& key) {
  const PickleValue* chosen = key.empty() ? &root : FindNested(root, key);
  if (chosen == nullptr) {
    std::vector<std::string> keys;
    keys.reserve(root.entries.size());
    for (const auto& [name, item] : root.entries) keys.emplace_back(name->text);
    throw InputError("it has no key \"" + key + "\", but " + ListNames(keys, kMostKeysListed));
  }
  std::vector<PickledTensor> tensors;
  for (const auto& [name, item] :
       FindStateDict(*chosen, key.empty() ? "" : key + ".", 0)->entries) {
    if (name->kind != Kind::kString || !IsTensor(*item)) continue;
    tensors.push_back(TensorDecoder(name->text).Decode(item->text, *item->arguments, 0));
  }
  return tensors;
}

bool FitsInStorage(const PickledTensor& tensor, int64_t storage_elements) {
  if (std::ranges::count(tensor.shape, 0) > 0) return true;
  int64_t last = tensor.offset;
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(tensor.shape[i] - 1, tensor.strides[i], &reach) ||
        __builtin_add_overflow(last, reach, &last)) {
      return false;
    }
  }
  return last < storage_elements;
}

}  // namespace gradsum
