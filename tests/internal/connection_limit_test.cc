// What the limit on connections can tell of a peer's progress.
#include "lib/rpc/server/connection_limit.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <future>
#include <string>

#include "lib/rpc/server/listener.h"
#include "lib/util/address.h"
#include "lib/util/descriptor.h"
#include "tests/support/data.h"
#include "tests/support/status.h"

namespace qs::test {
namespace {

using internal::ConnectionLimit;
using internal::Descriptor;

TEST(ConnectionLimitTest, CountsTheBytesThatAPeerHasTaken) {
  std::promise<int> accepted;
  const auto listener = Must(internal::OpenGrpcListener({.listen = "127.0.0.1:0"}));
  Must(listener->Start([&](int socket, const std::string&) { accepted.set_value(socket); }));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(Must(internal::Address::Parse(listener->address())).port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof(address);
  const Descriptor caller(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  ASSERT_EQ(connect(caller.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(getsockname(caller.get(), reinterpret_cast<sockaddr*>(&address), &size), 0);
  const std::string peer = "ipv4:127.0.0.1:" + std::to_string(ntohs(address.sin_port));
  const Descriptor served(accepted.get_future().get());

  const uint64_t before = ConnectionLimit::BytesTakenBy(peer);
  ASSERT_EQ(write(served.get(), "12345", 5), 5);
  EXPECT_TRUE(Eventually([&] { return ConnectionLimit::BytesTakenBy(peer) == before + 5; }));
  EXPECT_EQ(ConnectionLimit::BytesTakenBy("unix:"), 0);
}

}  // namespace
}  // namespace qs::test
