#include "common/flags/security_flags.h"

#include <string>
#include <vector>

#include <CLI/CLI.hpp>
#include <absl/strings/str_split.h>
#include <gtest/gtest.h>

namespace gradsum {
namespace {

Credentials::Options Parse(const std::string& line, bool listens) {
  Credentials::Options options;
  CLI::App app;
  AddSecurityFlags(app, options, listens);
  const std::vector<std::string> words = absl::StrSplit(line, ' ');
  app.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  return options;
}

TEST(SecurityFlags, EachSetsTheOptionOfItsName) {
  const Credentials::Options options =
      Parse("--token-file t --tls-ca a --tls-cert c --tls-key k --tls-name n --mutual-tls", true);
  EXPECT_EQ(options.token_file, "t");
  EXPECT_EQ(options.tls_ca, "a");
  EXPECT_EQ(options.tls_cert, "c");
  EXPECT_EQ(options.tls_key, "k");
  EXPECT_EQ(options.tls_name, "n");
  EXPECT_TRUE(options.mutual_tls);
  EXPECT_FALSE(options.insecure);
  EXPECT_TRUE(Parse("--insecure", true).insecure);
}

TEST(SecurityFlags, OnlyAListenerChoosesWhomToLetIn) {
  EXPECT_THROW(Parse("--mutual-tls", false), CLI::ExtrasError);
  EXPECT_THROW(Parse("--insecure", false), CLI::ExtrasError);
}

TEST(SecurityFlags, AnEmptyValueIsKeptForLoadToRefuse) {
  EXPECT_EQ(Parse("--tls-ca ", false).tls_ca, "");
}

}  // namespace
}  // namespace gradsum
