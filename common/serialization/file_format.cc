#include "common/serialization/file_format.h"

#include "common/base/input_error.h"

namespace gradsum {

WeightsFormat TellFormat(std::string_view start) {
  // Safetensors first: its header length can look like any signature, but its upper half is zero.
  if (start.size() > 8 && start.substr(4, 5) == std::string_view("\0\0\0\0{", 5)) {
    return WeightsFormat::kSafetensors;
  }
  if (start.starts_with("PK\x03\x04")) return WeightsFormat::kTorchZip;

  if (start.size() <= 8) throw InputError("it is empty or truncated. Copy or download it again");
  if (start.starts_with("version https://git-lfs")) {
    throw InputError("it is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`");
  }
  constexpr std::string_view kOldMagicNumber = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  if (start.find(kOldMagicNumber) != std::string_view::npos) {
    throw InputError(
        "it is in the format that torch.save used before PyTorch 1.6. Convert it with "
        "torch.save(torch.load(FILE, map_location=\"cpu\", weights_only=True), NEW_FILE)");
  }
  if (start.starts_with('\x80')) {
    throw InputError("it is a plain pickle. Write it with torch.save(model.state_dict(), FILE)");
  }
  if (start.starts_with('<')) {
    throw InputError("it is a web page, not the weights. Download the file that the page links to");
  }
  throw InputError("it is neither a safetensors file nor one from torch.save");
}

}  // namespace gradsum
