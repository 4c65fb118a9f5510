#include "common/serialization/old_torch_reader.h"

#include <algorithm>
#include <cstring>
#include <map>

#include <c10/core/CPUAllocator.h>

#include "common/base/input_error.h"
#include "common/serialization/pickle.h"
#include "common/serialization/pickled_tensors.h"
#include "common/serialization/storage_classes.h"
#include "common/serialization/torch_reader.h"

// The file is five pickles: a magic number, a version, facts about the machine, the saved object
// and a list of storage keys. Each storage follows, as a count of elements and then the elements.

namespace gradsum {
namespace {

struct StorageSize {
  uint64_t elements = 0;
  size_t element_bytes = 0;
};

[[noreturn]] void Damaged(const std::string& what) {
  throw InputError("it is truncated or damaged: " + what + ". Copy or download it again");
}

// Storages that no model may have must be stepped over too.
size_t ElementBytes(std::string_view storage_class) {
  storage_class.remove_prefix(storage_class.rfind('.') + 1);
  for (const auto& [type, name] : kStorageClasses) {
    if (name == storage_class) return c10::elementSize(type);
  }
  if (storage_class == "ComplexDoubleStorage") return 16;
  if (storage_class == "QInt32Storage") return 4;
  if (storage_class == "UntypedStorage" || storage_class.starts_with('Q')) return 1;
  Damaged("it names an unknown kind of storage");
}

std::map<std::string_view, StorageSize> StorageSizes(const Pickle& object) {
  std::map<std::string_view, StorageSize> sizes;
  for (const PickleValue* id : object.persistent_ids()) {
    // ("storage", class, key, device, elements, view)
    const std::vector<const PickleValue*>& fields = id->items;
    if (fields.size() < 5 || fields[0]->text != "storage") continue;
    sizes.emplace(fields[2]->text, StorageSize(fields[4]->integer, ElementBytes(fields[1]->text)));
  }
  return sizes;
}

std::map<std::string_view, std::string_view> SplitStorages(std::string_view rest,
                                                           const Pickle& object,
                                                           const Pickle& keys) {
  const std::map<std::string_view, StorageSize> sizes = StorageSizes(object);
  std::map<std::string_view, std::string_view> storages;
  for (const PickleValue* key : keys.root().items) {
    const auto size = sizes.find(key->text);
    if (size == sizes.end()) Damaged("it lists a storage that nothing uses");
    const auto [elements, element_bytes] = size->second;
    if (rest.size() < sizeof elements ||
        elements > (rest.size() - sizeof elements) / element_bytes) {
      Damaged("it ends before its tensors do");
    }
    if (std::memcmp(rest.data(), &elements, sizeof elements) != 0) {
      Damaged("a storage is not of the size that its tensors give");
    }
    storages[key->text] = rest.substr(sizeof elements, elements * element_bytes);
    rest.remove_prefix(sizeof elements + elements * element_bytes);
  }
  return storages;
}

}  // namespace

StateDict ReadOldTorchFile(std::string_view bytes, const std::string& key) {
  const Pickle magic_number(bytes);
  const Pickle version(bytes, magic_number.end());
  // Unlike the zip format, this one is little-endian whatever the machine was.
  const Pickle machine(bytes, version.end());
  const Pickle object(bytes, machine.end());
  const Pickle keys(bytes, object.end());
  const auto storages = SplitStorages(bytes.substr(keys.end()), object, keys);
  return ViewTensors(FindPickledTensors(object.root(), key), [&](const std::string& storage_key) {
    const auto found = storages.find(storage_key);
    if (found == storages.end()) Damaged("a tensor's storage is missing");
    c10::Storage copy(c10::Storage::use_byte_size_t(), found->second.size(),
                      c10::GetCPUAllocator());
    std::ranges::copy(found->second, static_cast<char*>(copy.mutable_data()));
    return copy;
  });
}

}  // namespace gradsum
