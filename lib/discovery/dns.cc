#include "lib/discovery/dns.h"

#define CARES_NO_DEPRECATED  // Their replacements are newer than Debian 12's c-ares.
#include <ares.h>
#include <arpa/inet.h>
#include <arpa/nameser.h>
#include <netdb.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <set>

#include "absl/functional/function_ref.h"
#include "lib/util/status.h"
#include "qs/security.h"

namespace qs::internal {
namespace {

struct Target {
  std::string host;
  int port = 0;
  int priority = 0;
  int status = ARES_SUCCESS;
  std::set<std::string> ips = {};  // Consul repeats an IPv4 address when asked for IPv6.
};

struct SrvAnswer {
  int status = ARES_SUCCESS;
  std::deque<Target> targets = {};
};

absl::Status LookUpError(const std::string& name, int status) {
  return absl::UnavailableError(
      fmt::format("cannot look up {}: {}", Quote(name), ares_strerror(status)));
}

void OnAddresses(void* context, int status, int /*timeouts*/, ares_addrinfo* answer) {
  Target& target = *static_cast<Target*>(context);
  target.status = status;
  if (answer == nullptr) return;
  for (const ares_addrinfo_node* node = answer->nodes; node != nullptr; node = node->ai_next) {
    std::array<char, NI_MAXHOST> ip{};
    if (getnameinfo(node->ai_addr, node->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      target.ips.insert(node->ai_family == AF_INET6 ? fmt::format("[{}]", ip.data()) : ip.data());
    }
  }
  ares_freeaddrinfo(answer);
}

void OnSrv(void* context, int status, int /*timeouts*/, unsigned char* packet, int size) {
  SrvAnswer& answer = *static_cast<SrvAnswer*>(context);
  ares_srv_reply* records = nullptr;
  answer.status = status == ARES_SUCCESS ? ares_parse_srv_reply(packet, size, &records) : status;
  for (const ares_srv_reply* record = records; record != nullptr; record = record->next) {
    answer.targets.push_back({record->host, record->port, record->priority});
  }
  ares_free_data(records);
}

class Channel {
 public:
  static absl::StatusOr<std::unique_ptr<Channel>> Open(const std::string& server, bool tcp) {
    [[maybe_unused]] static const int initialised = ares_library_init(ARES_LIB_INIT_ALL);
    ares_options options{};
    options.flags = tcp ? ARES_FLAG_USEVC : ARES_FLAG_EDNS;
    options.timeout = 1500;
    options.tries = tcp ? 1 : 2;
    options.ednspsz = 4096;  // The most that c-ares 1.18 reads.
    auto channel = std::make_unique<Channel>();
    int status =
        ares_init_options(&channel->channel_, &options,
                          ARES_OPT_FLAGS | ARES_OPT_TIMEOUTMS | ARES_OPT_TRIES | ARES_OPT_EDNSPSZ);
    if (status == ARES_SUCCESS && !server.empty()) {
      status = ares_set_servers_ports_csv(channel->channel_, server.c_str());
    }
    if (status == ARES_SUCCESS) return channel;
    return absl::UnavailableError(fmt::format("cannot use DNS: {}", ares_strerror(status)));
  }

  ~Channel() {
    if (channel_ != nullptr) ares_destroy(channel_);
  }

  SrvAnswer FindTargets(const std::string& name, const CancellationToken& cancellation) {
    SrvAnswer answer;
    ares_search(channel_, name.c_str(), ns_c_in, ns_t_srv, OnSrv, &answer);
    Finish(cancellation);
    return answer;
  }

  // Fails if any target's look-up does, since a partial list would pass for the whole.
  absl::StatusOr<std::vector<Endpoint>> FindAddresses(std::deque<Target> targets,
                                                      const CancellationToken& cancellation) {
    ares_addrinfo_hints hints{};
    hints.ai_flags = ARES_AI_NOSORT;
    int first_priority = INT_MAX;
    for (Target& target : targets) {
      first_priority = std::min(first_priority, target.priority);
      ares_getaddrinfo(channel_, target.host.c_str(), nullptr, &hints, OnAddresses, &target);
    }
    Finish(cancellation);
    std::vector<Endpoint> endpoints;
    for (const Target& target : targets) {
      const bool gone = target.status == ARES_ENOTFOUND || target.status == ARES_ENODATA;
      if (target.status != ARES_SUCCESS && (!gone || targets.size() == 1)) {
        return LookUpError(target.host, target.status);
      }
      for (const std::string& ip : target.ips) {
        endpoints.push_back(
            {fmt::format("{}:{}", ip, target.port), target.priority > first_priority, target.host});
      }
    }
    return endpoints;
  }

 private:
  // Returns once every query's callback has run.
  void Finish(const CancellationToken& cancellation) {
    constexpr int kPollMillis = 25;
    for (timeval next{}; ares_timeout(channel_, nullptr, &next) != nullptr;) {
      if (cancellation.reached()) return ares_cancel(channel_);
      std::array<ares_socket_t, ARES_GETSOCK_MAXNUM> sockets{};
      const unsigned wanted = ares_getsock(channel_, sockets.data(), sockets.size());
      std::vector<pollfd> polled;
      for (size_t i = 0; i < sockets.size(); ++i) {
        const int events = ((wanted >> i & 1) != 0 ? POLLIN : 0) |
                           ((wanted >> (i + sockets.size()) & 1) != 0 ? POLLOUT : 0);
        if (events != 0) polled.push_back({sockets[i], static_cast<short>(events), 0});
      }
      poll(polled.data(), polled.size(), kPollMillis);
      for (const pollfd& socket : polled) {
        ares_process_fd(channel_, (socket.revents & ~POLLOUT) != 0 ? socket.fd : ARES_SOCKET_BAD,
                        (socket.revents & POLLOUT) != 0 ? socket.fd : ARES_SOCKET_BAD);
      }
      ares_process_fd(channel_, ARES_SOCKET_BAD, ARES_SOCKET_BAD);  // For timeouts.
    }
  }

  ares_channel channel_ = nullptr;
};

using Endpoints = absl::StatusOr<std::vector<Endpoint>>;

// TCP comes first, since Consul cuts a UDP answer without saying so: to three records, or with EDNS
// to the size offered. Any failure leads to UDP, as c-ares may report a refused connection as an
// unknown name once it has also tried the hosts file.
Endpoints OverTcpOrUdp(const std::string& server, const CancellationToken& cancellation,
                       absl::FunctionRef<Endpoints(Channel&)> look_up) {
  const auto over = [&](bool tcp) -> Endpoints {
    QS_ASSIGN_OR_RETURN(const std::unique_ptr<Channel> channel, Channel::Open(server, tcp));
    return look_up(*channel);
  };
  Endpoints by_tcp = over(/*tcp=*/true);
  if (by_tcp.ok() || cancellation.reached()) return by_tcp;
  Endpoints by_udp = over(/*tcp=*/false);
  if (by_udp.ok() || by_udp.status() == by_tcp.status()) return by_udp;
  return absl::UnavailableError(fmt::format("over TCP, {}; over UDP, {}", Message(by_tcp.status()),
                                            Message(by_udp.status())));
}

}  // namespace

Endpoints LookUpHost(const std::string& host, int port, const std::string& server,
                     const CancellationToken& cancellation) {
  return OverTcpOrUdp(server, cancellation, [&](Channel& channel) {
    return channel.FindAddresses({{host, port}}, cancellation);
  });
}

Endpoints LookUpSrv(const std::string& name, const std::string& server,
                    const CancellationToken& cancellation) {
  return OverTcpOrUdp(server, cancellation, [&](Channel& channel) -> Endpoints {
    SrvAnswer answer = channel.FindTargets(name, cancellation);
    if (answer.status != ARES_SUCCESS) return LookUpError(name, answer.status);
    return channel.FindAddresses(std::move(answer.targets), cancellation);
  });
}

absl::Status ValidateServiceName(const std::string& name) {
  if (name.find('/') == std::string::npos && ValidateDatabaseName(name).ok()) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      fmt::format("{} is not a service name: use letters, digits, '.', '_' and '-'", Quote(name)));
}

}  // namespace qs::internal
