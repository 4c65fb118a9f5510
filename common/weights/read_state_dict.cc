#include <cerrno>
#include <fstream>
#include <system_error>

#include <ATen/ops/empty.h>

#include "common/base/input_error.h"
#include "common/tensor/dtype.h"
#include "common/weights/file_format.h"
#include "common/weights/safetensors_header.h"
#include "common/weights/state_dict.h"
#include "common/weights/torch_reader.h"

namespace gradsum {
namespace {

StateDict ReadSafetensors(std::istream& file, int64_t file_bytes) {
  StateDict tensors;
  for (const auto& [spec, begin, end] : ReadSafetensorsHeader(file, file_bytes)) {
    const at::Tensor tensor = at::empty(at::IntArrayRef(spec.shape().data(), spec.shape_size()),
                                        ToScalarType(spec.dtype()));
    if (!file.read(static_cast<char*>(tensor.data_ptr()), end - begin)) {
      throw InputError("reading \"" + spec.names(0) + "\" failed");
    }
    tensors.emplace_back(spec.names(0), tensor);
  }
  return tensors;
}

StateDict ReadEitherFormat(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) {
    throw InputError("it is a folder. Name the file in it, such as model.safetensors");
  }
  const auto file_bytes = static_cast<int64_t>(std::filesystem::file_size(path, error));
  if (error) throw InputError(error.message());
  std::ifstream file(path, std::ios::binary);
  if (!file) throw InputError(std::generic_category().message(errno));

  std::string start(std::min<int64_t>(kBytesToTellFormat, file_bytes), '\0');
  file.read(start.data(), std::ssize(start)).seekg(0);
  return TellFormat(start) == WeightsFormat::kSafetensors ? ReadSafetensors(file, file_bytes)
                                                          : ReadTorchFile(path);
}

}  // namespace

StateDict ReadStateDict(const std::filesystem::path& path) {
  try {
    return ReadEitherFormat(path);
  } catch (const InputError& error) {
    throw InputError("cannot read weights from " + path.string() + ": " + error.what());
  }
}

}  // namespace gradsum
