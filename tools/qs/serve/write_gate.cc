#include "serve/write_gate.h"

#include <cstdint>
#include <string_view>

#include "fmt/core.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr std::string_view kRemedy = "give the server a token file, or set http-writes to on";

bool IsUnix(std::string_view address) { return address.starts_with("unix:"); }

// Of HOST, HOST:PORT, [IP] or [IP]:PORT.
std::string_view HostOf(std::string_view address) {
  return address.ends_with(']') ? address : address.substr(0, address.rfind(':'));
}

// Without credentials, the right to write over gRPC is the ability to connect.
bool HttpCallersCanReachGrpc(const Settings& settings) {
  const std::string_view grpc = settings.listen;
  const std::string_view http = settings.http_listen;
  if (!IsUnix(grpc)) {
    return IsUnix(http) || HostOf(grpc) == HostOf(http) || HostOf(grpc) == "0.0.0.0" ||
           HostOf(grpc) == "[::]";
  }
  if (!IsUnix(http)) return false;
  const SocketAccess for_grpc = kMainListener.SocketIn(settings);
  const SocketAccess for_http = kHttpListener.SocketIn(settings);
  constexpr uint32_t kGroupConnects = 020;
  constexpr uint32_t kAllConnect = 002;
  if ((for_grpc.mode & kAllConnect) != 0) return true;
  return (for_http.mode & kAllConnect) == 0 &&
         ((for_http.mode & kGroupConnects) == 0 ||
          ((for_grpc.mode & kGroupConnects) != 0 && for_grpc.group == for_http.group));
}

// Whether nobody else's DNS can make `host` stand for this server.
bool CannotBeRebound(std::string_view host) {
  return host.starts_with('[') || EqualsIgnoreCase(host, "localhost") ||
         host.find_first_not_of("0123456789.") == std::string_view::npos;
}

absl::Status Denied(std::string_view cause) { return absl::PermissionDeniedError(Absl(cause)); }

}  // namespace

WriteGate::WriteGate(const Settings& settings)
    : authenticates_(!settings.token_file.empty() || !settings.tls_client_ca.empty()),
      is_wary_(!authenticates_ && settings.http_writes == "auto"),
      host_(IsUnix(settings.http_listen) ? "" : HostOf(settings.http_listen)) {
  if (settings.http_writes == "off") {
    closed_ = Denied("this server's http-writes is off");
  } else if (is_wary_ && !HttpCallersCanReachGrpc(settings)) {
    closed_ = Denied(fmt::format(
        "this listener only reads, since more callers can reach it than the gRPC one; {}",
        kRemedy));
  }
}

absl::Status WriteGate::Check(const HttpRequest& request) const {
  if (!closed_.ok()) return closed_;
  const std::string_view host = request.Header("host");
  // A browser adds Origin to every write. Even one that names this host may be another site's page,
  // whose DNS now points here; but such a page has no token, and fails the check of certificates.
  if (request.headers.Has("origin") || request.headers.Has("sec-fetch-site")) {
    const std::string_view origin = request.Header("origin");
    const size_t scheme = origin.find("://");
    if (!authenticates_ || scheme == std::string_view::npos ||
        !EqualsIgnoreCase(origin.substr(scheme + 3), host)) {
      return Denied("a browser page may write only to its own origin, and with credentials");
    }
  }
  if (!is_wary_) return absl::OkStatus();
  const auto has = [&](std::string_view name) { return request.headers.Has(name); };
  if (has("forwarded") || has("x-forwarded-for") || has("via")) {
    return Denied(fmt::format("a write through a proxy needs credentials; {}", kRemedy));
  }
  if (!host_.empty() && !CannotBeRebound(HostOf(host)) && !EqualsIgnoreCase(HostOf(host), host_)) {
    return Denied(
        fmt::format("a write without credentials must name the server by its address, "
                    "not as {}; {}",
                    Quote(host), kRemedy));
  }
  return absl::OkStatus();
}

}  // namespace qs::program
