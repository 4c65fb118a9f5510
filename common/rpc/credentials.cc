#include "common/rpc/credentials.h"

#include <utility>

#include <grpcpp/client_context.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/channel_arguments.h>

#include "common/base/status.h"
#include "common/rpc/tls_settings.h"
#include "common/rpc/token.h"

namespace gradsum {
namespace {

constexpr char kTokenHeader[] = "authorization";

absl::Status CheckCombination(const Credentials::Options& options) {
  if (options.tls_cert && !options.tls_key) return BadInput("--tls-cert needs --tls-key");
  if (options.tls_key && !options.tls_cert) return BadInput("--tls-key needs --tls-cert");
  if (options.insecure && (options.mutual_tls || options.token_file)) {
    return BadInput("--insecure lets anyone in, and ",
                    options.mutual_tls ? "--mutual-tls" : "--token-file",
                    " does not; give only one of them");
  }
  if (options.mutual_tls && !(options.tls_ca && options.tls_cert)) {
    return BadInput("--mutual-tls needs --tls-cert and --tls-key, and --tls-ca to check clients");
  }
  if (!options.tls_name) return absl::OkStatus();
  if (!options.tls_ca && !options.tls_cert) return BadInput("--tls-name needs --tls-ca");
  if (const std::string& name = *options.tls_name;
      !Address{name}.IsIp() && (name.starts_with('[') || !Address::Parse(name + ":0").ok())) {
    return BadInput("--tls-name takes a host name or IP address with no port, not \"", name, "\"");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Credentials> Credentials::Load(const Options& options) {
  GRADSUM_RETURN_IF_ERROR(CheckCombination(options));
  Credentials credentials;
  credentials.mutual_tls_ = options.mutual_tls;
  credentials.insecure_ = options.insecure;
  GRADSUM_ASSIGN_OR_RETURN(std::optional<Token> token, Token::Load(options.token_file));
  if (options.tls_ca || options.tls_cert) {
    GRADSUM_ASSIGN_OR_RETURN(TlsSettings tls, TlsSettings::Load(options));
    credentials.tls_ = std::make_shared<TlsSettings>(std::move(tls));
    if (token) credentials.token_ = std::make_shared<Token>(*std::move(token));
  } else if (token) {
    GRADSUM_RETURN_IF_ERROR(credentials.DeriveTlsFrom(*token));
  }
  return credentials;
}

absl::StatusOr<Credentials> Credentials::OfThisUser() {
  static const absl::StatusOr<Credentials> own = []() -> absl::StatusOr<Credentials> {
    GRADSUM_ASSIGN_OR_RETURN(const Token token, Token::OfThisUser());
    Credentials credentials;
    GRADSUM_RETURN_IF_ERROR(credentials.DeriveTlsFrom(token));
    return credentials;
  }();
  return own;
}

absl::Status Credentials::DeriveTlsFrom(const Token& token) {
  GRADSUM_ASSIGN_OR_RETURN(TlsSettings tls, DeriveTlsSettings(token));
  tls_ = std::make_shared<TlsSettings>(std::move(tls));
  mutual_tls_ = true;
  return absl::OkStatus();
}

absl::Status Credentials::CheckMayListenOn(const Address& address) const {
  if (tls_ && !tls_->has_certificate()) {
    return BadInput("--tls-ca turns on TLS, so listening on ", address.ToString(),
                    " needs --tls-cert and --tls-key too");
  }
  if (address.IsLoopback() || token_ || mutual_tls_ || insecure_) return absl::OkStatus();
  return BadInput("anyone who can reach ", address.ToString(),
                  " could read and change this job's weights",
                  tls_ ? ", as TLS alone checks no client" : "",
                  ". Give every process a token (GRADSUM_TOKEN or --token-file), or use "
                  "--mutual-tls, or pass --insecure on a network that you trust");
}

std::shared_ptr<grpc::ServerCredentials> Credentials::ForServer() const {
  if (!tls_) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      mutual_tls_ ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                  : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  if (mutual_tls_) options.pem_root_certs = tls_->trusted.text;
  options.pem_key_cert_pairs.push_back({tls_->key.text, tls_->certificate.text});
  return grpc::SslServerCredentials(options);
}

std::shared_ptr<grpc::ChannelCredentials> Credentials::ForChannel(
    grpc::ChannelArguments& arguments) const {
  if (!tls_) return grpc::InsecureChannelCredentials();
  if (tls_->server_name) arguments.SetSslTargetNameOverride(*tls_->server_name);
  return grpc::SslCredentials({.pem_root_certs = tls_->trusted.text,
                               .pem_private_key = tls_->key.text,
                               .pem_cert_chain = tls_->certificate.text});
}

void Credentials::Sign(grpc::ClientContext& call) const {
  if (token_) call.AddMetadata(kTokenHeader, token_->Header());
}

absl::Status Credentials::Check(const grpc::ServerContext& call) const {
  if (!token_) return absl::OkStatus();
  const auto header = call.client_metadata().find(kTokenHeader);
  if (header == call.client_metadata().end()) {
    return absl::UnauthenticatedError(
        "the server needs the job's token, and none was sent; set GRADSUM_TOKEN or give "
        "--token-file");
  }
  if (token_->Matches({header->second.data(), header->second.size()})) return absl::OkStatus();
  return absl::UnauthenticatedError(
      "the token is not the server's; give every process the same GRADSUM_TOKEN or --token-file");
}

}  // namespace gradsum
