#include "server/checkpoint/safetensors_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <functional>
#include <iterator>
#include <numeric>

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "common/base/checksum.h"
#include "common/base/durable_file.h"
#include "common/base/status.h"
#include "common/layout/tensor_spec.h"
#include "common/serialization/safetensors_header.h"

namespace gradsum {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

absl::Status WriteError(const std::filesystem::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot write ", path.string()));
}

// The format allows no gaps, so this order is what aligns each tensor to its element size.
std::vector<size_t> WidestFirst(const std::vector<v1::TensorSpec>& specs) {
  std::vector<size_t> order(specs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return ElementBytes(specs[i].dtype()); });
  return order;
}

bool IsWellFormed(const v1::TensorSpec& spec) {
  return !spec.names().empty() && ElementBytes(spec.dtype()) > 0 &&
         std::ranges::all_of(spec.shape(), [](int64_t extent) { return extent >= 0; });
}

// The text's length, then the text, padded so that the data starts at a multiple of 8.
absl::StatusOr<std::string> EncodeHeader(const nlohmann::json& header) {
  std::string text;
  try {
    text = header.dump();
  } catch (const nlohmann::json::type_error&) {
    return BadInput("a tensor's name is not UTF-8");
  }
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace

absl::StatusOr<std::unique_ptr<SafetensorsWriter>> SafetensorsWriter::Create(
    const std::filesystem::path& path, const std::vector<v1::TensorSpec>& tensors,
    const FileNotes& notes) {
  std::unique_ptr<SafetensorsWriter> writer(new SafetensorsWriter(path));
  const absl::StatusOr<std::string> header = writer->LayOut(tensors, notes);
  if (!header.ok()) return WithContext(header.status(), path.string());
  writer->header_bytes_ = std::ssize(*header);
  if (notes.contains(kChecksumNote)) {
    const std::string key = absl::StrCat("\"", kChecksumNote, "\":\"");
    writer->checksum_place_ = static_cast<int64_t>(header->find(key) + key.size());
  }
  writer->file_ =
      open(writer->temporary_path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (writer->file_ < 0) return WriteError(path);
  GRADSUM_RETURN_IF_ERROR(writer->WriteAt(0, *header));
  return writer;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path)
    : path_(path), temporary_path_(path.string() + ".tmp") {}

SafetensorsWriter::~SafetensorsWriter() {
  if (file_ < 0) return;
  close(file_);
  unlink(temporary_path_.c_str());
}

absl::Status SafetensorsWriter::Write(int tensor, int64_t offset, absl::string_view bytes) {
  const int64_t size = std::ssize(bytes);
  if (tensor < 0 || tensor >= std::ssize(tensors_) || offset < 0 ||
      offset > tensors_[tensor].bytes - size) {
    return absl::OutOfRangeError(absl::StrCat(path_.string(), ": tensor ", tensor,
                                              " has no room for ", size, " bytes at ", offset));
  }
  for (const int64_t start : tensors_[tensor].starts) {
    GRADSUM_RETURN_IF_ERROR(WriteAt(header_bytes_ + start + offset, bytes));
  }
  tensors_[tensor].written.emplace_back(offset, offset + size);
  return absl::OkStatus();
}

absl::Status SafetensorsWriter::Finish() {
  GRADSUM_RETURN_IF_ERROR(CheckComplete());
  if (checksum_place_ != 0) {
    GRADSUM_ASSIGN_OR_RETURN(const FileSummary tensors, Summarize(temporary_path_, header_bytes_));
    GRADSUM_RETURN_IF_ERROR(WriteAt(checksum_place_, ContentChecksum(specs_, tensors.checksum)));
  }
  if (fsync(file_) != 0 || std::rename(temporary_path_.c_str(), path_.c_str()) != 0) {
    return WriteError(path_);
  }
  close(std::exchange(file_, -1));
  return Sync(path_.parent_path() / ".");
}

absl::StatusOr<std::string> SafetensorsWriter::LayOut(const std::vector<v1::TensorSpec>& specs,
                                                      const FileNotes& notes) {
  nlohmann::json header;
  header["__metadata__"] = notes;
  header["__metadata__"]["format"] = "pt";
  if (notes.contains(kChecksumNote)) header["__metadata__"][kChecksumNote] = Checksum("");
  specs_ = specs;
  tensors_.resize(specs.size());
  int64_t start = 0;
  for (const size_t i : WidestFirst(specs)) {
    const v1::TensorSpec& spec = specs[i];
    if (!IsWellFormed(spec)) return BadInput("tensor ", i, " lacks a valid name, type or shape");
    Tensor& tensor = tensors_[i];
    tensor.name = spec.names(0);
    tensor.bytes = ByteCount(spec);
    for (const std::string& name : spec.names()) {
      if (header.contains(name)) return BadInput("the tensor name \"", name, "\" is taken");
      header[name] = {{"dtype", DtypeName(spec.dtype())},
                      {"shape", std::vector<int64_t>(spec.shape().begin(), spec.shape().end())},
                      {"data_offsets", {start, start + tensor.bytes}}};
      tensor.starts.push_back(start);
      start += tensor.bytes;
    }
  }
  return EncodeHeader(header);
}

absl::Status SafetensorsWriter::WriteAt(int64_t position, absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(file_, bytes.data(), bytes.size(), position);
    if (count < 0) return WriteError(path_);
    bytes.remove_prefix(count);
    position += count;
  }
  return absl::OkStatus();
}

absl::Status SafetensorsWriter::CheckComplete() {
  for (Tensor& tensor : tensors_) {
    std::ranges::sort(tensor.written);
    int64_t covered = 0;
    for (const auto& [begin, end] : tensor.written) {
      if (begin <= covered) covered = std::max(covered, end);
    }
    if (covered < tensor.bytes) {
      return absl::FailedPreconditionError(absl::StrCat(
          path_.string(), ": byte ", covered, " of \"", tensor.name, "\" was never written"));
    }
  }
  return absl::OkStatus();
}

}  // namespace gradsum
