#include "common/serialization/old_torch_reader.h"

#include <absl/strings/escaping.h>

#include "tests/common/serialization/weight_bytes.h"

namespace gradsum::test {
namespace {

// Written by PyTorch 1.0.0 on Python 2.7, which pickles strings and dicts in its own way:
//   base = torch.arange(6.).view(2, 3)
//   state = OrderedDict([("weight", Parameter(base)), ("column", base[:, 1]), ("steps",
//   tensor(7))]) torch.save({"epoch": 2**40, "arch": "tiny", "best": ones(1).half(), "state_dict":
//   state}, FILE)
constexpr char kBase64[] =
    "gAKKCmz8nEb5IGqoUBkugAJN6QMugAJ9cQEoVRBwcm90b2NvbF92ZXJzaW9ucQJN6QNVCnR5cGVfc2l6ZXNxA31xBChV"
    "A2ludHEFSwRVBXNob3J0cQZLAlUEbG9uZ3EHSwR1VQ1saXR0bGVfZW5kaWFucQiIdS6AAn1xAShVCnN0YXRlX2RpY3Rx"
    "AmNjb2xsZWN0aW9ucwpPcmRlcmVkRGljdApxA11xBChdcQUoVQZ3ZWlnaHRxBmN0b3JjaC5fdXRpbHMKX3JlYnVpbGRf"
    "cGFyYW1ldGVyCnEHY3RvcmNoLl91dGlscwpfcmVidWlsZF90ZW5zb3JfdjIKcQgoKFUHc3RvcmFnZXEJY3RvcmNoCkZs"
    "b2F0U3RvcmFnZQpxClUOOTQ3MjMzMDc2MjU0NDBxC1UDY3B1cQyKAQZOdFFLAEsCSwOGSwNLAYaJaANdcQ2FUnEOdFJx"
    "D4hoA11xEIVScRGHUnESZV1xEyhVBmNvbHVtbnEUaAgoKGgJaApVDjk0NzIzMzA3NjI1NDQwcRVoDIoBBk50UUsBSwKF"
    "SwOFiWgDXXEWhVJxF3RScRhlXXEZKFUFc3RlcHNxGmgIKChoCWN0b3JjaApMb25nU3RvcmFnZQpxG1UOOTQ3MjMzMDc1"
    "NDgzMzZxHGgMigEBTnRRSwApKYloA11xHYVScR50UnEfZWWFUnEgVQVlcG9jaHEhSTEwOTk1MTE2Mjc3NzYKVQRhcmNo"
    "cSJVBHRpbnlxI1UEYmVzdHEkaAgoKGgJY3RvcmNoCkhhbGZTdG9yYWdlCnElVQ45NDcyMzMwNzY3NjQ5NnEmaAyKAQFO"
    "dFFLAEsBhUsBhYloA11xJ4VScSh0UnEpdS6AAl1xAShVDjk0NzIzMzA3NTQ4MzM2cQJVDjk0NzIzMzA3NjI1NDQwcQNV"
    "Djk0NzIzMzA3Njc2NDk2cQRlLgEAAAAAAAAABwAAAAAAAAAGAAAAAAAAAAAAAAAAAIA/AAAAQAAAQEAAAIBAAACgQAEA"
    "AAAAAAAAADw=";

std::string FromPython2() {
  std::string bytes;
  absl::Base64Unescape(kBase64, &bytes);
  return bytes;
}

TEST(OldTorchFile, FromPython2KeepsItsValuesAndSharedMemory) {
  const StateDict state = ReadOldTorchFile(FromPython2(), "");
  ASSERT_THAT(state, testing::ElementsAre(testing::Key("weight"), testing::Key("column"),
                                          testing::Key("steps")));
  EXPECT_EQ(state[0].second[1][2].item<float>(), 5);
  EXPECT_EQ(state[1].second[1].item<float>(), 4);
  EXPECT_EQ(state[2].second.item<int64_t>(), 7);
  EXPECT_TRUE(state[0].second.is_alias_of(state[1].second));
}

TEST(OldTorchFile, IsRefusedWhereverItIsCut) {
  const std::string bytes = FromPython2();
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT([&] { ReadOldTorchFile(bytes.substr(0, size), ""); }, Refuses("truncated")) << size;
  }
}

TEST(OldTorchFile, WithAByteTooManyInAStorageIsRefused) {
  std::string bytes = FromPython2();
  bytes.insert(bytes.size() - 48, 1, '\1');
  EXPECT_THAT([&] { ReadOldTorchFile(bytes, ""); }, Refuses("not of the size"));
}

TEST(LongOldTorchFile, IsReadOrRefusedWhicheverByteIsChanged) {
  const std::string original = FromPython2();
  for (size_t position = 0; position < original.size(); ++position) {
    for (int byte = 0; byte < 256; ++byte) {
      std::string bytes = original;
      bytes[position] = static_cast<char>(byte);
      try {
        ASSERT_FALSE(ReadOldTorchFile(bytes, "").empty());
      } catch (const InputError& error) {
        ASSERT_STRNE(error.what(), "");
      }
    }
  }
}

}  // namespace
}  // namespace gradsum::test
