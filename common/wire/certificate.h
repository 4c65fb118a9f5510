#pragma once

#include <openssl/x509.h>

#include <string>
#include <vector>

namespace gradsum {

// The DNS names and IP addresses that a certificate is for.
std::vector<std::string> NamesOf(X509* certificate);

// Whether gRPC accepts `certificate` from a server with this name or IP address.
bool IsFor(X509* certificate, const std::string& host);

// "CN=gradsum CA"
std::string IssuerOf(const X509* certificate);

// "2026-01-31 12:00:00 UTC"
std::string TimeText(const ASN1_TIME* time);

}  // namespace gradsum
