#include "common/wire/certificate.h"

#include <arpa/inet.h>

#include <algorithm>
#include <ctime>

#include <absl/strings/strip.h>
#include <absl/time/time.h>

#include "common/wire/address.h"
#include "common/wire/openssl.h"

namespace gradsum {
namespace {

std::string TextOf(const ASN1_STRING* text) {
  return {reinterpret_cast<const char*>(ASN1_STRING_get0_data(text)),
          static_cast<size_t>(ASN1_STRING_length(text))};
}

std::vector<std::string> AlternativeNamesOf(const X509* certificate) {
  const OpenSslPtr<GENERAL_NAMES> entries(static_cast<GENERAL_NAMES*>(
      X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr)));
  std::vector<std::string> names;
  for (int i = 0; i < sk_GENERAL_NAME_num(entries.get()); ++i) {
    const GENERAL_NAME* entry = sk_GENERAL_NAME_value(entries.get(), i);
    if (entry->type == GEN_DNS) names.push_back(TextOf(entry->d.dNSName));
    if (entry->type != GEN_IPADD) continue;
    const std::string ip = TextOf(entry->d.iPAddress);
    if (ip.size() != sizeof(in_addr) && ip.size() != sizeof(in6_addr)) continue;
    char text[INET6_ADDRSTRLEN];
    const int family = ip.size() == sizeof(in_addr) ? AF_INET : AF_INET6;
    names.emplace_back(inet_ntop(family, ip.data(), text, sizeof(text)));
  }
  return names;
}

}  // namespace

std::vector<std::string> NamesOf(X509* certificate) {
  std::vector<std::string> names = AlternativeNamesOf(certificate);
  const X509_NAME* subject = X509_get_subject_name(certificate);
  const int common_name = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);
  if (names.empty() && common_name >= 0) {
    names.push_back(TextOf(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, common_name))));
  }
  return names;
}

bool IsFor(X509* certificate, const std::string& host) {
  const std::vector<std::string> alternatives = AlternativeNamesOf(certificate);
  // gRPC compares IP addresses as text, and never with the common name.
  if (Address{host}.IsIp()) {
    return std::ranges::count(alternatives, host.substr(0, host.find('%'))) > 0;
  }
  const absl::string_view name = absl::StripSuffix(host, ".");
  const unsigned flags = X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS |
                         (alternatives.empty() ? 0 : X509_CHECK_FLAG_NEVER_CHECK_SUBJECT);
  return X509_check_host(certificate, name.data(), name.size(), flags, nullptr) == 1;
}

std::string IssuerOf(const X509* certificate) {
  const OpenSslPtr<BIO> output(BIO_new(BIO_s_mem()));
  X509_NAME_print_ex(output.get(), X509_get_issuer_name(certificate), 0, XN_FLAG_RFC2253);
  return Drain(output.get());
}

std::string TimeText(const ASN1_TIME* time) {
  std::tm fields = {};
  if (ASN1_TIME_to_tm(time, &fields) != 1) return "an unreadable date";
  const absl::TimeZone utc = absl::UTCTimeZone();
  return absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", absl::FromTM(fields, utc), utc);
}

}  // namespace gradsum
