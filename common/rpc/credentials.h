#pragma once

#include <memory>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "common/rpc/address.h"

namespace grpc {
class ChannelArguments;
class ChannelCredentials;
class ClientContext;
class ServerContext;
class ServerCredentials;
}  // namespace grpc

namespace gradsum {

class Token;
struct TlsSettings;

// How a process proves itself to its peers and checks them. See docs/security.md. The default is
// plain text with no token. Immutable, and so thread-safe.
class Credentials {
 public:
  // The flags of the same names.
  struct Options {
    // Takes the place of GRADSUM_TOKEN.
    std::optional<std::string> token_file;
    std::optional<std::string> tls_ca;
    std::optional<std::string> tls_cert;
    std::optional<std::string> tls_key;
    // The name that servers' certificates must have, in place of the host that is dialled.
    std::optional<std::string> tls_name;
    bool mutual_tls = false;
    bool insecure = false;
  };

  // Reads and checks the files. An error is kInvalidArgument and never contains the token or key.
  static absl::StatusOr<Credentials> Load(const Options& options);

  // Whether there is neither a token nor TLS.
  bool is_plain() const { return !tls_; }
  bool insecure() const { return insecure_; }

  // This user's token, which keeps other users out of a job on loopback that was given no token.
  static absl::StatusOr<Credentials> OfThisUser();

  // kInvalidArgument if these credentials can't, or may not, guard a listener on `address`.
  absl::Status CheckMayListenOn(const Address& address) const;

  std::shared_ptr<grpc::ServerCredentials> ForServer() const;
  std::shared_ptr<grpc::ChannelCredentials> ForChannel(grpc::ChannelArguments& arguments) const;

  // Every call is signed before it starts, and checked before its handler does anything else.
  void Sign(grpc::ClientContext& call) const;
  // OK or kUnauthenticated.
  absl::Status Check(const grpc::ServerContext& call) const;

 private:
  absl::Status DeriveTlsFrom(const Token& token);

  // Each is null if not in use. The token goes with each call only if the user gave TLS files.
  // Otherwise `tls_` is derived from the token.
  std::shared_ptr<const Token> token_;
  std::shared_ptr<const TlsSettings> tls_;
  bool mutual_tls_ = false;
  bool insecure_ = false;
};

}  // namespace gradsum
