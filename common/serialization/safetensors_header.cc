#include "common/serialization/safetensors_header.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <set>
#include <string>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "common/base/checksum.h"
#include "common/base/input_error.h"
#include "common/layout/tensor_spec.h"

namespace gradsum {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

using Json = nlohmann::json;

// The format's own limit.
constexpr uint64_t kLongestHeader = 100'000'000;
// Leaves room to add the header's length.
constexpr uint64_t kLargestNumber = std::numeric_limits<int64_t>::max() / 2;

template <typename... Pieces>
[[noreturn]] void Damaged(const Pieces&... pieces) {
  throw InputError(absl::StrCat("its safetensors header is damaged: ", pieces...));
}

[[noreturn]] void Truncated(int64_t has, int64_t needs) {
  throw InputError(absl::StrCat("it is truncated: it has ", has, " bytes and needs at least ",
                                needs, ". Copy or download it again"));
}

// The parser takes some 50 bytes of memory for each level. A real header has three.
void CheckNesting(const std::string& text) {
  constexpr int kDeepest = 8;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    if (c == ']' || c == '}') --depth;
    if ((c == '[' || c == '{') && ++depth > kDeepest) Damaged("it nests too deep");
  }
}

std::vector<int64_t> Numbers(const std::string& name, const Json& entry, const char* field) {
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array()) Damaged("\"", name, "\" has no ", field);
  std::vector<int64_t> numbers;
  for (const Json& number : *list) {
    if (!number.is_number_unsigned() || number.get<uint64_t>() > kLargestNumber) {
      Damaged("\"", name, "\" has a bad number in its ", field);
    }
    numbers.push_back(number.get<int64_t>());
  }
  return numbers;
}

v1::Dtype DtypeOf(const std::string& name, const Json& entry) {
  const auto field = entry.find("dtype");
  if (field == entry.end() || !field->is_string()) Damaged("\"", name, "\" has no dtype");
  const auto& spelling = field->get_ref<const std::string&>();
  v1::Dtype dtype = v1::DTYPE_UNSPECIFIED;
  if (!v1::Dtype_Parse("DTYPE_" + spelling, &dtype) || ElementBytes(dtype) == 0) {
    throw InputError(absl::StrCat("\"", name, "\" has an unsupported dtype (", spelling,
                                  "). Convert it before saving"));
  }
  return dtype;
}

SafetensorsEntry ParseEntry(const std::string& name, const Json& entry, int64_t data_start) {
  v1::TensorSpec spec;
  spec.add_names(name);
  spec.set_dtype(DtypeOf(name, entry));
  // An empty tensor's strides must not overflow either.
  int64_t span = ElementBytes(spec.dtype());
  for (const int64_t extent : Numbers(name, entry, "shape")) {
    spec.add_shape(extent);
    if (__builtin_mul_overflow(span, std::max<int64_t>(extent, 1), &span)) {
      Damaged("\"", name, "\" is impossibly large");
    }
  }
  const std::vector<int64_t> offsets = Numbers(name, entry, "data_offsets");
  if (offsets.size() != 2 || offsets[1] - offsets[0] != ByteCount(spec)) {
    Damaged("the data_offsets of \"", name, "\" don't fit ", ShapeAndType(spec));
  }
  return {
      .spec = std::move(spec), .begin = data_start + offsets[0], .end = data_start + offsets[1]};
}

}  // namespace

std::string ContentChecksum(const std::vector<v1::TensorSpec>& tensors, const std::string& data) {
  std::set<std::string> lines;
  for (const v1::TensorSpec& spec : tensors) {
    for (const std::string& name : spec.names()) {
      lines.insert(
          absl::StrCat(name, " ", DtypeName(spec.dtype()), " ", absl::StrJoin(spec.shape(), ",")));
    }
  }
  return Checksum(absl::StrCat(absl::StrJoin(lines, "\n"), "\n", data));
}

std::vector<SafetensorsEntry> ReadSafetensorsHeader(std::istream& file, int64_t file_bytes,
                                                    FileNotes* notes) {
  uint64_t length = 0;
  if (!file.read(reinterpret_cast<char*>(&length), sizeof length)) {
    Truncated(file_bytes, sizeof length);
  }
  if (length > kLongestHeader) Damaged("it claims to be ", length, " bytes long");
  const auto data_start = static_cast<int64_t>(sizeof length + length);
  if (data_start > file_bytes) Truncated(file_bytes, data_start);
  std::string text(length, '\0');
  file.read(text.data(), std::ssize(text));
  CheckNesting(text);
  const Json header = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) Damaged("it is no JSON object");

  std::vector<SafetensorsEntry> entries;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") {
      entries.push_back(ParseEntry(name, entry, data_start));
    } else if (notes != nullptr) {
      for (const auto& [key, value] : entry.items()) {
        if (value.is_string()) (*notes)[key] = value.get<std::string>();
      }
    }
  }
  std::ranges::sort(entries, {},
                    [](const auto& entry) { return std::pair(entry.begin, entry.end); });
  int64_t covered = data_start;
  for (const SafetensorsEntry& entry : entries) {
    if (entry.begin != covered) Damaged("a gap or overlap before \"", entry.spec.names(0), "\"");
    covered = entry.end;
  }
  if (covered > file_bytes) Truncated(file_bytes, covered);
  if (covered < file_bytes) Damaged("it describes ", covered, " of ", file_bytes, " bytes");
  return entries;
}

}  // namespace gradsum
