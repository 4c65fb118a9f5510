#include "common/rpc/credentials.h"

#include <openssl/ec.h>
#include <openssl/pem.h>

#include <string>

#include <absl/strings/str_replace.h>

#include "common/rpc/openssl.h"
#include "common/rpc/tls_settings.h"
#include "common/rpc/token.h"
#include "tests/common/rpc/credentials_fixture.h"

namespace gradsum::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

auto IsUnauthenticated(const char* text) {
  return FailsWith(absl::StatusCode::kUnauthenticated, text);
}

std::string EncryptedKey() {
  const OpenSslPtr<EVP_PKEY> key(EVP_EC_gen("P-256"));
  const OpenSslPtr<BIO> pem(BIO_new(BIO_s_mem()));
  PEM_write_bio_PKCS8PrivateKey(pem.get(), key.get(), EVP_aes_128_cbc(), "open", 4, nullptr,
                                nullptr);
  return Drain(pem.get());
}

auto FailsToConnect() { return FailsWith(absl::StatusCode::kUnavailable, ""); }

class TokenTest : public CredentialsFixture {
 protected:
  Credentials WithToken(const std::string& bytes) { return Load({.token_file = Saved(bytes)}); }
};

TEST_F(TokenTest, OnlyTheSameTokenCompletesAHandshake) {
  const GuardedServer server(WithToken("hunter2"));
  EXPECT_THAT(server.CallWith(WithToken("hunter2")), IsOk());
  EXPECT_THAT(server.CallWith({}), FailsToConnect());
  for (const char* other : {"hunter", "hunter22", "hunter3", "Hunter2"}) {
    EXPECT_THAT(server.CallWith(WithToken(other)), FailsToConnect()) << other;
  }
}

TEST_F(TokenTest, TheServersCertificateIsNotEnoughForAClient) {
  const std::string file = Saved("hunter2");
  const std::optional<Token> token = Token::Load(file).value();
  if (!token) FAIL();
  const TlsSettings derived = DeriveTlsSettings(*token).value();
  const std::string certificate = Saved(derived.certificate.text);
  const GuardedServer server(Load({.token_file = file}));
  Options client = {.tls_ca = certificate, .tls_name = "gradsum"};
  EXPECT_THAT(server.CallWith(Load(client)), FailsToConnect());
  client.tls_cert = certificate;
  client.tls_key = Saved(derived.key.text);
  EXPECT_THAT(server.CallWith(Load(client)), IsOk());
}

TEST_F(TokenTest, AClientWithOneRefusesAServerWithNone) {
  const GuardedServer server{Credentials()};
  EXPECT_THAT(server.CallWith({}), IsOk());
  EXPECT_THAT(server.CallWith(WithToken("hunter2")), FailsToConnect());
}

TEST_F(TokenTest, BesideTlsFilesOtherClientsSendItAsABearerToken) {
  Options options = Tls(ca_.Issue("server"));
  options.token_file = Saved("a%b c+/=");
  const GuardedServer server(Load(options));
  const Credentials client = Load({.tls_ca = ca_.cert()});
  EXPECT_THAT(server.CallWith(client, "Bearer a%b c+/="), IsOk());
  EXPECT_THAT(server.CallWith(client, "bearer a%b c+/="), IsOk());
  for (const char* header : {"a%b c+/=", "Bearer", "Bearer a%b c+/", "Digest a%b c+/="}) {
    EXPECT_THAT(server.CallWith(client, header), IsUnauthenticated("not the server's")) << header;
  }
}

TEST_F(TokenTest, AUsersOwnIsMadeOnceInAFolderThatNobodyElseCanOpen) {
  const std::filesystem::path own = folder_.path() / "own";
  const std::string secret = ReadOrMakeSecret(own).value();
  EXPECT_EQ(ReadOrMakeSecret(own).value(), secret);
  EXPECT_NE(ReadOrMakeSecret(folder_.path() / "other").value(), secret);
  EXPECT_EQ(status(own).permissions(), std::filesystem::perms::owner_all);

  create_directory_symlink(own, folder_.path() / "link");
  EXPECT_THAT(ReadOrMakeSecret(folder_.path() / "link"), IsRefused("only you can open"));
  permissions(own, std::filesystem::perms::all);
  EXPECT_THAT(ReadOrMakeSecret(own), IsRefused("only you can open"));
}

TEST_F(TokenTest, IsTheSameHoweverItWasSaved) {
  token_variable_.Set(" ab\n");
  const GuardedServer server(Load({}));
  const std::string utf16("\xff\xfe\x61\0\x62\0\r\0\n\0", 10);
  for (const std::string& bytes :
       {std::string("ab"), std::string("ab\n"), std::string("\t ab \r\n"),
        std::string("\xef\xbb\xbf\x61\x62\r\n"), utf16}) {
    EXPECT_THAT(server.CallWith(WithToken(bytes)), IsOk()) << bytes;
  }
  const ScopedVariable home("HOME", folder_.path());
  folder_.Write("token", "ab");
  EXPECT_THAT(server.CallWith(Load({.token_file = "~/token"})), IsOk());
}

TEST_F(TokenTest, TheFileWinsOverTheVariable) {
  const GuardedServer server(WithToken("from the file"));
  token_variable_.Set("from the variable");
  EXPECT_THAT(server.CallWith(WithToken("from the file")), IsOk());
  EXPECT_THAT(server.CallWith(Load({})), FailsToConnect());
}

TEST_F(TokenTest, TheLongestTokenOfAnyBytesArrives) {
  std::string bytes;
  while (bytes.size() < Token::kMaxBytes) bytes += static_cast<char>(bytes.size());
  const GuardedServer server(WithToken(bytes));
  EXPECT_THAT(server.CallWith(WithToken(bytes)), IsOk());
  bytes.back() = 'x';
  EXPECT_THAT(server.CallWith(WithToken(bytes)), FailsToConnect());
}

TEST_F(TokenTest, AnEmptyOversizedOrUnreadableOneIsAnError) {
  const auto load = [](const std::string& path) { return Credentials::Load({.token_file = path}); };
  const std::string blank = Saved(" \r\n");
  EXPECT_THAT(load(blank), IsRefused("--token-file " + blank + " is empty"));
  EXPECT_THAT(load(""), IsRefused("--token-file is empty"));
  EXPECT_THAT(load(Saved(std::string(4097, 'x'))), IsRefused("4097 bytes"));
  EXPECT_THAT(load(Saved(std::string(2 << 20, 'x'))), IsRefused("larger than 1 MiB"));
  EXPECT_THAT(load(folder_.path() / "gone"), IsRefused("/gone: No such file"));
  EXPECT_THAT(load(folder_.path()), IsRefused("Is a directory"));
  token_variable_.Set("");
  EXPECT_THAT(Credentials::Load({}), IsRefused("GRADSUM_TOKEN is empty"));
}

TEST_F(TokenTest, OneGivenInPlaceOfItsPathIsNotRepeated) {
  const absl::Status status = Credentials::Load({.token_file = "9f86d081884c7d659a2f"}).status();
  EXPECT_THAT(status.ToString(), AllOf(HasSubstr("not its contents"), Not(HasSubstr("9f86"))));
}

using TlsTest = CredentialsFixture;

TEST_F(TlsTest, AClientNeedsOnlyTheCaAndStillNeedsTheToken) {
  const Identity own = ca_.Issue("server");
  const std::string token = Saved("hunter2");
  const GuardedServer server(Load({.token_file = token, .tls_cert = own.cert, .tls_key = own.key}));
  EXPECT_THAT(server.CallWith(Load({.token_file = token, .tls_ca = ca_.cert()})), IsOk());
  EXPECT_THAT(server.CallWith(Load({.tls_ca = ca_.cert()})), IsUnauthenticated("none was sent"));
}

TEST_F(TlsTest, OneSetOfFlagsListensAndDialsByIpAddress) {
  Options options = MutualTls(ca_.Issue("node", {.names = "DNS:gradsum"}));
  options.tls_name = "gradsum";
  const Credentials both = Load(options);
  EXPECT_THAT(GuardedServer(both).CallWith(both), IsOk());
}

TEST_F(TlsTest, WithoutACaAProcessTrustsOnlyItsOwnCertificate) {
  const Identity own = ca_.Issue("node");
  const Credentials both = Load({.tls_cert = own.cert, .tls_key = own.key});
  EXPECT_THAT(GuardedServer(both).CallWith(both), IsOk());
  EXPECT_THAT(GuardedServer(Load(Tls(ca_.Issue("other")))).CallWith(both), Not(IsOk()));
}

TEST_F(TlsTest, ReadsChainsBundlesAndFilesFromWindows) {
  const CertificateAuthority middle("intermediate", &ca_);
  const Identity own = middle.Issue("node");
  const auto from_windows = [&](const std::string& text) {
    return Saved("\xef\xbb\xbf" + absl::StrReplaceAll(text, {{"\n", "\r\n"}}));
  };
  const std::string all =
      from_windows(ReadFile(own.key) + ReadFile(own.cert) + ReadFile(middle.cert()));
  Options options = MutualTls({all, all});
  options.tls_ca = from_windows(ReadFile(CertificateAuthority("x").cert()) + ReadFile(ca_.cert()));
  const GuardedServer server(Load(options));
  EXPECT_THAT(server.CallWith(Load(options)), IsOk());
}

TEST_F(TlsTest, ABadFileIsNamed) {
  const Identity own = ca_.Issue("node");
  const auto load = [&](const Identity& files) { return Credentials::Load(Tls(files)); };
  const std::string junk = Saved("not PEM");
  EXPECT_THAT(load({own.cert, junk}), IsRefused("--tls-key " + junk + " holds no PEM private key"));
  EXPECT_THAT(load({junk, own.key}), IsRefused("--tls-cert " + junk + " holds no PEM certificate"));
  EXPECT_THAT(load({own.key, own.cert}), IsRefused("goes with --tls-key"));
  EXPECT_THAT(load({own.cert, ca_.Issue("other").key}), IsRefused("is not the key of --tls-cert"));
  EXPECT_THAT(load({own.cert, junk + "-gone"}), IsRefused("-gone: No such file"));
  EXPECT_THAT(load(ca_.Issue("old", {.first_day = -9, .last_day = -2})), IsRefused("has expired"));
  EXPECT_THAT(load({own.cert, Saved(EncryptedKey())}), IsRefused("needs a passphrase"));

  const std::string pem = ReadFile(ca_.cert());
  EXPECT_THAT(Credentials::Load({.tls_ca = Saved("")}), IsRefused("holds no PEM certificate"));
  EXPECT_THAT(Credentials::Load({.tls_ca = Saved(pem + pem.substr(0, 200))}),
              IsRefused("certificate 2 is damaged"));
}

TEST_F(TlsTest, AKeyGivenInPlaceOfItsPathIsNotRepeated) {
  const Identity own = ca_.Issue("node");
  const std::string key = ReadFile(own.key);
  EXPECT_THAT(Credentials::Load(Tls({own.cert, key})).status().ToString(),
              AllOf(HasSubstr("not its contents"), Not(HasSubstr(key.substr(40, 20)))));
}

TEST_F(TlsTest, SenselessFlagsAreNamed) {
  const auto load = Credentials::Load;
  EXPECT_THAT(load({.tls_cert = "c"}), IsRefused("--tls-cert needs --tls-key"));
  EXPECT_THAT(load({.tls_key = "k"}), IsRefused("--tls-key needs --tls-cert"));
  EXPECT_THAT(load({.tls_name = "n"}), IsRefused("--tls-name needs --tls-ca"));
  EXPECT_THAT(load({.tls_ca = "a", .mutual_tls = true}), IsRefused("--mutual-tls needs"));
  EXPECT_THAT(load({.tls_cert = "c", .tls_key = "k", .mutual_tls = true}), IsRefused("--tls-ca"));
  EXPECT_THAT(load({.mutual_tls = true, .insecure = true}), IsRefused("only one"));
  EXPECT_THAT(load({.token_file = "t", .insecure = true}), IsRefused("only one"));
  for (const char* name : {"", "head:7100", "https://head", "[::1]"}) {
    EXPECT_THAT(load({.tls_ca = "a", .tls_name = name}), IsRefused("with no port")) << name;
  }
}

using MayListenTest = CredentialsFixture;

TEST_F(MayListenTest, BeyondLoopbackNeedsATokenMutualTlsOrInsecure) {
  const Address everywhere{"0.0.0.0", 7100};
  const Identity own = ca_.Issue("server");
  for (const Options& open : {Options(), Tls(own)}) {
    EXPECT_THAT(Load(open).CheckMayListenOn({"127.0.0.1", 7100}), IsOk());
    EXPECT_THAT(Load(open).CheckMayListenOn(everywhere),
                AllOf(IsRefused("0.0.0.0:7100"), IsRefused("GRADSUM_TOKEN or --token-file"),
                      IsRefused("--mutual-tls"), IsRefused("--insecure")));
  }
  for (const Options& allowed :
       {Options{.token_file = Saved("t")}, MutualTls(own), Options{.insecure = true}}) {
    EXPECT_THAT(Load(allowed).CheckMayListenOn(everywhere), IsOk());
  }
}

TEST_F(MayListenTest, InsecureDoesNotTurnOffTheTokenInTheEnvironment) {
  token_variable_.Set("hunter2");
  EXPECT_THAT(GuardedServer(Load({.insecure = true})).CallWith({}), FailsToConnect());
}

TEST_F(MayListenTest, TlsWithoutACertificateNeverFallsBackToPlainText) {
  const Credentials client = Load({.tls_ca = ca_.cert()});
  EXPECT_THAT(client.CheckMayListenOn({"127.0.0.1", 0}), IsRefused("--tls-cert and --tls-key"));
  EXPECT_THROW(GuardedServer{client}, std::runtime_error);
}

}  // namespace
}  // namespace gradsum::test
