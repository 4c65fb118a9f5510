#include "common/serialization/torch_reader.h"

#include <caffe2/serialize/inline_container.h>

#include <map>
#include <memory>
#include <string_view>

#include <ATen/ops/empty.h>

#include "common/base/input_error.h"
#include "common/serialization/storage_classes.h"

namespace gradsum {
namespace {

using Archive = caffe2::serialize::PyTorchStreamReader;

std::unique_ptr<Archive> Open(const std::filesystem::path& path) {
  try {
    return std::make_unique<Archive>(path.string());
  } catch (const c10::Error&) {
    throw InputError(
        "it is a zip file that is truncated, damaged or not from torch.save. Copy or download it "
        "again, or unpack it if the weights are inside");
  }
}

std::string ReadText(Archive& archive, const std::string& record) {
  const auto [data, size] = archive.getRecord(record);
  return {static_cast<const char*>(data.get()), size};
}

c10::ScalarType TypeOf(const PickledTensor& tensor) {
  for (const auto& [type, storage_class] : kStorageClasses) {
    if (storage_class == tensor.storage_class) return type;
  }
  throw InputError("\"" + tensor.name + "\" has an unsupported dtype (" + tensor.storage_class +
                   "). Convert it before saving");
}

c10::Storage ReadStorage(Archive& archive, const std::string& key) {
  auto [data, size] = archive.getRecord("data/" + key);
  return {c10::Storage::use_byte_size_t(), size, std::move(data)};
}

at::Tensor View(const PickledTensor& tensor, const c10::Storage& storage) {
  const c10::ScalarType type = TypeOf(tensor);
  if (!FitsInStorage(tensor, storage.nbytes() / c10::elementSize(type))) {
    throw InputError("it is damaged: \"" + tensor.name + "\" reaches beyond its data");
  }
  return at::empty({0}, type).set_(storage, tensor.offset, tensor.shape, tensor.strides);
}

StateDict ReadArchive(Archive& archive, const std::string& key) {
  if (archive.hasRecord("constants.pkl")) {
    throw InputError(
        "it is a TorchScript archive. Save its weights alone, with "
        "torch.save(torch.jit.load(FILE).state_dict(), NEW_FILE)");
  }
  if (!archive.hasRecord("data.pkl")) {
    throw InputError(
        "it is an archive that torch.save did not write. Write the weights with "
        "torch.save(model.state_dict(), FILE)");
  }
  if (archive.hasRecord("byteorder") && ReadText(archive, "byteorder") != "little") {
    throw InputError("it is from a big-endian machine. Load it with PyTorch and save it again");
  }
  const std::string bytes = ReadText(archive, "data.pkl");
  const Pickle pickle(bytes);
  return ViewTensors(FindPickledTensors(pickle.root(), key), [&](const std::string& storage_key) {
    return ReadStorage(archive, storage_key);
  });
}

}  // namespace

StateDict ViewTensors(const std::vector<PickledTensor>& pickled,
                      const std::function<c10::Storage(const std::string&)>& read_storage) {
  std::map<std::string, c10::Storage> storages;
  StateDict tensors;
  for (const PickledTensor& tensor : pickled) {
    c10::Storage& storage = storages[tensor.storage_key];
    if (!storage) storage = read_storage(tensor.storage_key);
    tensors.emplace_back(tensor.name, View(tensor, storage));
  }
  return tensors;
}

StateDict ReadTorchFile(const std::filesystem::path& path, const std::string& key) {
  const std::unique_ptr<Archive> archive = Open(path);
  try {
    return ReadArchive(*archive, key);
  } catch (const c10::Error& error) {
    const std::string_view message = error.what_without_backtrace();
    throw InputError("it is damaged (" + std::string(message.substr(0, message.find(". "))) +
                     "). Copy or download it again");
  }
}

}  // namespace gradsum
