#include "server/metrics/event_files.h"

#include <array>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <limits>
#include <system_error>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <nlohmann/json.hpp>

#include "gradsum/v1/tensorboard.pb.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;
using Event = v1::TensorBoardEvent;

constexpr char kExtension[] = ".gradsum";

// CRC-32C, which neither zlib nor the oldest Abseil that we support has.
constexpr std::array<uint32_t, 256> kCrcOfByte = [] {
  std::array<uint32_t, 256> table = {};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78);
    table[byte] = crc;
  }
  return table;
}();

template <typename Number>
std::string BytesOf(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// A TFRecord is its length and then its data, each followed by a masked CRC.
void WriteChecked(std::ostream& file, const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) crc = (crc >> 8) ^ kCrcOfByte[(crc ^ byte) & 0xff];
  file << bytes << BytesOf<uint32_t>(std::rotr(~crc, 15) + 0xa282ead8);
}

void Write(std::ostream& file, const Event& event) {
  const std::string data = event.SerializeAsString();
  WriteChecked(file, BytesOf<uint64_t>(data.size()));
  WriteChecked(file, data);
}

std::ofstream Replace(const fs::path& run) {
  std::error_code shows_in_the_stream;
  fs::create_directories(run, shows_in_the_stream);
  for (const fs::directory_entry& old : fs::directory_iterator(run, shows_in_the_stream)) {
    // A TensorBoard whose file is deleted never goes on to the next.
    if (old.path().extension() == kExtension) fs::resize_file(old, 0, shows_in_the_stream);
  }
  const int64_t micros = absl::ToUnixMicros(absl::Now());
  std::ofstream file(run / absl::StrCat("events.out.tfevents.", micros / 1'000'000, ".",
                                        absl::Dec(micros % 1'000'000, absl::kZeroPad6), kExtension),
                     std::ios::binary);
  Event event;
  event.set_wall_time(static_cast<double>(micros) / 1e6);
  event.set_file_version("brain.Event:2");
  Write(file, event);
  event.mutable_session_log()->set_status(Event::SessionLog::STATUS_START);
  Write(file, event);
  return file;
}

}  // namespace

EventFiles::EventFiles(const fs::path& folder)
    : folder_(folder), train_(Replace(folder / "train")), eval_(Replace(folder / "eval")) {
  NoteFailure();
}

void EventFiles::Add(const nlohmann::json& line) {
  if (!failure_.ok()) return;
  Event event;
  bool evaluation = false;
  for (const auto& [key, value] : line.items()) {
    if (key == "split") evaluation = value == "eval";
    if (!value.is_number() && !value.is_null()) continue;
    const double number =
        value.is_null() ? std::numeric_limits<double>::quiet_NaN() : value.get<double>();
    if (key == "step") {
      event.set_step(static_cast<int64_t>(number));
    } else if (key == "time") {
      event.set_wall_time(number);
    } else {
      Event::Summary::Value& scalar = *event.mutable_summary()->add_value();
      scalar.set_tag(key);
      scalar.set_simple_value(static_cast<float>(number));
    }
  }
  Write(evaluation ? eval_ : train_, event);
  NoteFailure();
}

absl::Status EventFiles::Flush() {
  if (failure_.ok()) {
    train_.flush();
    eval_.flush();
    NoteFailure();
  }
  return failure_.ok() || std::exchange(failure_told_, true) ? absl::OkStatus() : failure_;
}

void EventFiles::NoteFailure() {
  if (train_ && eval_) return;
  failure_ = absl::InternalError(absl::StrCat("cannot write in ", folder_.string(), ": ",
                                              std::generic_category().message(errno)));
}

}  // namespace gradsum
