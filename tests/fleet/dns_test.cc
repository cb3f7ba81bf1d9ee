// A resolver that speaks only UDP, in front of a real Consul.
#include "lib/discovery/dns.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "lib/util/address.h"
#include "tests/fleet/consul_fixture.h"
#include "tests/support/data.h"

namespace qs::test {
namespace {

class UdpRelay {
 public:
  explicit UdpRelay(const std::string& target) {
    const auto loopback = [](int port) {
      return sockaddr_in{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    };
    const sockaddr_in own = loopback(port_.port());
    const sockaddr_in other = loopback(Must(internal::Address::Parse(target)).port);
    EXPECT_EQ(bind(front_, reinterpret_cast<const sockaddr*>(&own), sizeof(own)), 0);
    EXPECT_EQ(connect(back_, reinterpret_cast<const sockaddr*>(&other), sizeof(other)), 0);
    const timeval stop_check{0, 200'000};
    setsockopt(front_, SOL_SOCKET, SO_RCVTIMEO, &stop_check, sizeof(stop_check));
    // An answer that came after the relay had given up on it would go to the next query.
    const timeval patience = absl::ToTimeval(kPatience);
    setsockopt(back_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    thread_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) RelayOne();
    });
  }
  ~UdpRelay() {
    thread_ = {};
    for (const int fd : {front_, back_, tcp_}) close(fd);
  }

  const std::string& address() const { return port_.address(); }

  // From now on TCP connections are not refused but never answered, as behind some firewalls.
  void SwallowTcp() const {
    const int on = 1;
    setsockopt(tcp_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    const sockaddr_in own{AF_INET, htons(port_.port()), {htonl(INADDR_LOOPBACK)}, {}};
    EXPECT_EQ(bind(tcp_, reinterpret_cast<const sockaddr*>(&own), sizeof(own)), 0);
    EXPECT_EQ(listen(tcp_, 16), 0);
  }

 private:
  void RelayOne() const {
    std::array<char, 1 << 16> packet;
    sockaddr client{};
    socklen_t client_size = sizeof(client);
    ssize_t size = recvfrom(front_, packet.data(), packet.size(), 0, &client, &client_size);
    if (size > 0) size = send(back_, packet.data(), size, 0);
    if (size > 0) size = recv(back_, packet.data(), packet.size(), 0);
    if (size > 0) sendto(front_, packet.data(), size, 0, &client, client_size);
  }

  const ReservedPort port_;
  const int front_ = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const int back_ = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const int tcp_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::jthread thread_;
};

using Dns = ConsulTest;

TEST_F(Dns, AResolverWithoutTcpGivesEveryInstance) {
  constexpr size_t kInstances = 20;  // Too many for the 512 bytes of plain UDP.
  const ConsulAgent agent("a");
  const ReservedPort port;
  std::vector<std::unique_ptr<ConsulRegistration>> registrations;
  for (size_t i = 1; i <= kInstances; ++i) {
    registrations.push_back(
        Register(agent, "qs", "127.0.0." + std::to_string(i) + ":" + std::to_string(port.port())));
  }
  const UdpRelay resolver(agent.discovery().dns_server);
  const internal::CancellationToken never{};
  const std::string name = "qs.service.consul";
  ASSERT_TRUE(Eventually([&] {
    const auto by_tcp = internal::LookUpSrv(name, agent.discovery().dns_server, never);
    return by_tcp.ok() && by_tcp->size() == kInstances;
  }));
  for (const bool silent : {false, true}) {
    if (silent) resolver.SwallowTcp();
    const auto all = IsOkAndHolds(::testing::SizeIs(kInstances));
    EXPECT_THAT(internal::LookUpSrv(name, resolver.address(), never), all);
    EXPECT_THAT(internal::LookUpHost(name, 1, resolver.address(), never), all);
  }
}

}  // namespace
}  // namespace qs::test
