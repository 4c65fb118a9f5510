#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>
#include <fstream>
#include <system_error>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "common/base/input_error.h"
#include "common/base/unique_fd.h"
#include "common/tensor/dtype.h"
#include "common/weights/file_format.h"
#include "common/weights/safetensors_header.h"
#include "common/weights/state_dict.h"
#include "common/weights/torch_reader.h"

namespace gradsum {
namespace {

// Not at::from_file, whose mapping is writable and so can't be larger than the host's memory.
at::Tensor MapBytes(const std::filesystem::path& path, int64_t size) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  void* bytes = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (bytes == MAP_FAILED) throw InputError(std::generic_category().message(errno));
  return at::from_blob(bytes, {size}, [size](void* start) { munmap(start, size); }, at::kByte);
}

StateDict ReadSafetensors(const std::filesystem::path& path, std::istream& file,
                          int64_t file_bytes) {
  const std::vector<SafetensorsEntry> entries = ReadSafetensorsHeader(file, file_bytes);
  const at::Tensor all = MapBytes(path, file_bytes);
  StateDict tensors;
  for (const auto& [spec, begin, end] : entries) {
    const at::IntArrayRef shape(spec.shape().data(), spec.shape_size());
    const at::ScalarType type = ToScalarType(spec.dtype());
    at::Tensor bytes = all.narrow(0, begin, end - begin);
    if (begin % static_cast<int64_t>(at::elementSize(type)) != 0) bytes = bytes.clone();
    tensors.emplace_back(spec.names(0),
                         begin == end ? at::empty(shape, type) : bytes.view(type).view(shape));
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
  return TellFormat(start) == WeightsFormat::kSafetensors ? ReadSafetensors(path, file, file_bytes)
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
