#include "lib/util/address.h"

#include <arpa/inet.h>
#include <sys/un.h>

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

std::optional<in6_addr> ParseIpv6(std::string_view host) {
  in6_addr address{};
  if (!host.starts_with('[') || !host.ends_with(']') ||
      inet_pton(AF_INET6, std::string(host.substr(1, host.size() - 2)).c_str(), &address) != 1) {
    return std::nullopt;
  }
  return address;
}

bool IsHostName(std::string_view host) {
  return !host.empty() && std::ranges::all_of(host, [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
  });
}

}  // namespace

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  constexpr std::string_view kUnix = "unix:";
  // The system would read the address only up to that byte, and so use another one.
  if (text.find('\0') != std::string_view::npos) {
    return absl::InvalidArgumentError(fmt::format("the address {} has a zero byte", Quote(text)));
  }
  Address address;
  if (text.starts_with(kUnix)) {
    std::string_view path = text.substr(kUnix.size());
    while (path.starts_with("///")) path.remove_prefix(2);
    address.path = path;
    if (!path.empty() && path.size() < sizeof(sockaddr_un::sun_path)) return address;
    return absl::InvalidArgumentError(fmt::format("the socket path in {} must have 1 to {} bytes",
                                                  Quote(text), sizeof(sockaddr_un::sun_path) - 1));
  }
  const size_t colon = text.rfind(':');
  address.host = text.substr(0, colon);
  if (colon != std::string_view::npos && (IsHostName(address.host) || ParseIpv6(address.host)) &&
      absl::SimpleAtoi(AbslView(text.substr(colon + 1)), &address.port) && address.port >= 0 &&
      address.port <= UINT16_MAX) {
    return address;
  }
  return absl::InvalidArgumentError(
      fmt::format("{} is not an address; write host:port, [IPv6]:port or unix:PATH", Quote(text)));
}

bool Address::is_ip() const {
  in_addr v4{};
  return ParseIpv6(host) || inet_pton(AF_INET, host.c_str(), &v4) == 1;
}

bool Address::is_local() const {
  if (is_unix() || absl::EqualsIgnoreCase(host, "localhost")) return true;
  if (const std::optional<in6_addr> v6 = ParseIpv6(host)) return IN6_IS_ADDR_LOOPBACK(&*v6);
  in_addr v4{};
  return inet_pton(AF_INET, host.c_str(), &v4) == 1 && ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
}

std::string Address::ToString() const {
  return is_unix() ? "unix:" + path : fmt::format("{}:{}", host, port);
}

}  // namespace qs::internal
