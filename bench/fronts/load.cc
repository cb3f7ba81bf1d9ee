#include "bench/fronts/load.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <span>

#include "bench/support/measure.h"
#include "fmt/core.h"
#include "lib/util/descriptor.h"

namespace qs::bench {
namespace {

using internal::Descriptor;

struct Caller {
  Descriptor socket;
  std::string input = {};
  size_t awaited = 0;
};

void Send(const Descriptor& socket, std::string_view bytes) {
  Require(send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) ==
              static_cast<ssize_t>(bytes.size()),
          "the server did not take a request");
}

Descriptor Connect(const Endpoint& endpoint) {
  Descriptor connection(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(endpoint.port);
  Require(connect(connection.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0,
          "cannot connect to the server");
  const int on = 1;
  setsockopt(connection.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  if (!endpoint.greeting.empty()) {
    Send(connection, endpoint.greeting);
    std::string reply(5, ' ');
    recv(connection.get(), reply.data(), reply.size(), MSG_WAITALL);
    Require(reply == "+OK\r\n", "the server refused the greeting");
  }
  return connection;
}

}  // namespace

Cost Drive(const Endpoint& endpoint, const Traffic& traffic) {
  constexpr int kPatienceMilliseconds = 60'000;
  const Descriptor poller(epoll_create1(EPOLL_CLOEXEC));
  std::vector<Caller> callers(traffic.connections);
  for (Caller& caller : callers) {
    caller.socket = Connect(endpoint);
    epoll_event event = {.events = EPOLLIN, .data = {.ptr = &caller}};
    Require(epoll_ctl(poller.get(), EPOLL_CTL_ADD, caller.socket.get(), &event) == 0, "no epoll");
  }
  size_t sent = 0;
  size_t answered = 0;
  const auto ask = [&](Caller& caller) {
    if (sent >= traffic.requests) return;
    Send(caller.socket, traffic.next());
    sent += caller.awaited = traffic.depth;
  };
  std::vector<char> buffer(size_t{256} << 10);
  std::array<epoll_event, 64> events;

  const double cpu_before = Usage::Of(endpoint.pid).cpu_seconds;
  const Stopwatch watch;
  for (Caller& caller : callers) ask(caller);
  while (answered < sent) {
    const int count = epoll_wait(poller.get(), events.data(), events.size(), kPatienceMilliseconds);
    Require(count > 0, "the server has stopped answering");
    for (const epoll_event& event : std::span(events.data(), count)) {
      Caller& caller = *static_cast<Caller*>(event.data.ptr);
      const ssize_t got = recv(caller.socket.get(), buffer.data(), buffer.size(), 0);
      Require(got > 0, "the server closed a connection");
      std::string_view rest(buffer.data(), got);
      const bool is_buffered = !caller.input.empty();
      if (is_buffered) rest = caller.input.append(rest);
      for (size_t size = 0; !rest.empty() && (size = traffic.reply_bytes(rest)) > 0;) {
        rest.remove_prefix(size);
        --caller.awaited;
        ++answered;
      }
      is_buffered ? caller.input.erase(0, caller.input.size() - rest.size()) : caller.input = rest;
      if (caller.awaited == 0) ask(caller);
    }
  }
  const double seconds = watch.seconds();
  return {Ratio(seconds * 1e6, answered),
          Ratio((Usage::Of(endpoint.pid).cpu_seconds - cpu_before) * 1e6, answered)};
}

std::vector<Cost> DriveInTurns(const std::vector<Endpoint>& endpoints, const Traffic& traffic) {
  constexpr size_t kRounds = 5;
  std::vector<std::array<Cost, kRounds>> rounds(endpoints.size());
  for (size_t round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < endpoints.size(); ++i) rounds[i][round] = Drive(endpoints[i], traffic);
  }
  std::vector<Cost> medians(endpoints.size());
  for (size_t i = 0; i < endpoints.size(); ++i) {
    for (const auto figure : {&Cost::wall, &Cost::server_cpu}) {
      std::ranges::sort(rounds[i], {}, figure);
      medians[i].*figure = rounds[i][kRounds / 2].*figure;
    }
  }
  return medians;
}

FrontEnd::FrontEnd(const std::filesystem::path& dir, const std::string& protocol)
    : served_(dir, Role::kRoot, {fmt::format("--{}-listen={}", protocol, port_), "--memory=2GiB"}) {
  std::ifstream(served_.security().token_file) >> token_;
}

void FrontEnd::Settle() {
  Require(Eventually(120, [&] { return Must(client().Stats()).memory_share() == 1; }),
          "the values do not fit in memory");
  AwaitIdle(served_.process().pid());
}

}  // namespace qs::bench
