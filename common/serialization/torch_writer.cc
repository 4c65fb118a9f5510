#include "common/serialization/torch_writer.h"

#include <caffe2/serialize/inline_container.h>

#include <string_view>

#include <c10/util/strides.h>

#include "common/base/input_error.h"
#include "common/serialization/pickle_opcodes.h"
#include "common/serialization/storage_classes.h"

namespace gradsum {
namespace {

using enum Opcode;

std::string_view StorageClassOf(const at::Tensor& tensor) {
  for (const auto& [type, storage_class] : kStorageClasses) {
    if (type == tensor.scalar_type()) return storage_class;
  }
  throw InputError(std::string("cannot save a tensor of dtype ") +
                   c10::toString(tensor.scalar_type()));
}

// Uses only what torch.load accepts with weights_only=True, which torch::pickle_save does not.
class StateDictPickler {
 public:
  // The i-th tensor's elements belong in the record data/i, in row-major order.
  StateDictPickler(const StateDict& tensors, const std::string& key) {
    Put(kProto);
    PutLittleEndian(2, 1);
    if (!key.empty()) {
      Put(kEmptyDict);
      PutString(key);
    }
    PutOrderedDict();
    for (size_t i = 0; i < tensors.size(); ++i) {
      PutString(tensors[i].first);
      PutTensor(tensors[i].second, std::to_string(i));
      Put(kSetItem);
    }
    if (!key.empty()) Put(kSetItem);
    Put(kStop);
  }

  const std::string& bytes() const { return bytes_; }

 private:
  void Put(Opcode opcode) { bytes_.push_back(static_cast<char>(opcode)); }

  void PutLittleEndian(uint64_t value, int size) {
    for (int i = 0; i < size; ++i) bytes_.push_back(static_cast<char>(value >> 8 * i));
  }

  void PutInteger(int64_t value) {
    Put(kLong1);
    PutLittleEndian(sizeof value, 1);
    PutLittleEndian(value, sizeof value);
  }

  void PutIntegers(at::IntArrayRef values) {
    Put(kMark);
    for (const int64_t value : values) PutInteger(value);
    Put(kTuple);
  }

  void PutString(std::string_view text) {
    Put(kBinUnicode);
    PutLittleEndian(text.size(), 4);
    bytes_ += text;
  }

  void PutGlobal(std::string_view module, std::string_view name) {
    Put(kGlobal);
    bytes_.append(module).append("\n").append(name).append("\n");
  }

  void PutOrderedDict() {
    PutGlobal("collections", "OrderedDict");
    Put(kEmptyTuple);
    Put(kReduce);
  }

  void PutStorage(const at::Tensor& tensor, const std::string& storage_key) {
    Put(kMark);
    PutString("storage");
    PutGlobal("torch", StorageClassOf(tensor));
    PutString(storage_key);
    PutString("cpu");
    PutInteger(tensor.numel());
    Put(kTuple);
    Put(kBinPersId);
  }

  void PutTensor(const at::Tensor& tensor, const std::string& storage_key) {
    PutGlobal("torch._utils", "_rebuild_tensor_v2");
    Put(kMark);
    PutStorage(tensor, storage_key);
    PutInteger(0);  // storage_offset
    PutIntegers(tensor.sizes());
    PutIntegers(c10::contiguous_strides(tensor.sizes()));
    Put(kNewFalse);    // requires_grad
    PutOrderedDict();  // backward_hooks
    Put(kTuple);
    Put(kReduce);
  }

  std::string bytes_;
};

}  // namespace

void WriteTorchFile(const StateDict& tensors, const std::string& key, std::ostream& out) {
  const StateDictPickler pickler(tensors, key);
  // The archive is never told of a failure, as its destructor would then throw.
  caffe2::serialize::PyTorchStreamWriter archive([&out](const void* data, size_t size) {
    out.write(static_cast<const char*>(data), static_cast<std::streamsize>(size));
    return size;
  });
  archive.writeRecord("data.pkl", pickler.bytes().data(), pickler.bytes().size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor dense = tensors[i].second.contiguous();
    archive.writeRecord("data/" + std::to_string(i), dense.const_data_ptr(), dense.nbytes());
  }
  archive.writeEndOfFile();
}

}  // namespace gradsum
