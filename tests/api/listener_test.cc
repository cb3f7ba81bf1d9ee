// Accepting connections in a host that runs short of descriptors, or forks.
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/api/common.h"

namespace qs::test {
namespace {

// Holds every free descriptor, under a limit that is lowered to keep them few.
class DescriptorHog {
 public:
  DescriptorHog() {
    getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit lowered = {.rlim_cur = 256, .rlim_max = before_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &lowered);
    for (int fd = 0; (fd = open("/dev/null", O_RDONLY | O_CLOEXEC)) >= 0;) held_.push_back(fd);
  }
  DescriptorHog(const DescriptorHog&) = delete;
  DescriptorHog& operator=(const DescriptorHog&) = delete;
  ~DescriptorHog() {
    while (!held_.empty()) ReleaseOne();
    setrlimit(RLIMIT_NOFILE, &before_);
  }

  void ReleaseOne() {
    close(held_.back());
    held_.pop_back();
  }

 private:
  rlimit before_{};
  std::vector<int> held_;
};

TEST(Listener, AnEmbeddedServerOutlivesAShortageOfDescriptors) {
  Deployment deployment;
  RootHost& root = deployment.root();
  Server& server = root.server();
  const auto connected = deployment.Connect(root.address());
  Put(*connected, "k", "v");
  const auto late = deployment.Connect(root.address());
  EXPECT_OK(server.Health());
  {
    DescriptorHog hog;
    // The wait outlasts what either side remembers of its token file.
    EXPECT_THAT(connected->WaitFor(2, Seconds(1)), StatusIs(kDeadlineExceeded));
    EXPECT_THAT(connected->Get("k"), Holds("v"));
    hog.ReleaseOne();  // For the client's socket.
    EXPECT_THAT(server.Health(), StatusIs(kUnavailable, HasSubstr("descriptors")));
    EXPECT_TRUE(
        Eventually([&] { return !late->Get("k").ok() && server.Stats().refused_connections > 0; }));
  }
  EXPECT_OK(server.Health());
  EXPECT_TRUE(Eventually([&] { return late->Get("k").ok(); }));
}

TEST(Listener, ANameIsServedAndHeldOnAllItsAddresses) {
  Deployment deployment;
  const auto server = Must(Server::Start(
      {.listen = "localhost:0", .security = deployment.security()}, *deployment.root()));
  const std::string port = server->address().substr(server->address().find(':'));
  EXPECT_EQ(server->address(), "localhost" + port);
  EXPECT_OK(deployment.Connect("127.0.0.1" + port)->Get("k"));
  EXPECT_THAT(Listener::Open({.listen = "localhost" + port}), FailsWith(HasSubstr("in use")));
}

// One way to hand newer gRPC a connection aborts if the caller has already left.
TEST(Listener, CallersThatResetAtOnceDoNoHarm) {
  Deployment deployment;
  RootHost& root = deployment.root();
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(root.port());
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  for (int i = 0; i < 200; ++i) {
    const int caller = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const linger reset = {.l_onoff = 1, .l_linger = 0};
    setsockopt(caller, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
    EXPECT_EQ(connect(caller, reinterpret_cast<sockaddr*>(&address), sizeof(address)), 0);
    close(caller);
  }
  const auto client = deployment.Connect(root.address());
  EXPECT_OK(client->Get("k", kPatiently));
  EXPECT_TRUE(Eventually([&] { return root.server().Stats().connections == 1; }));
}

TEST(Listener, AForkedChildLeavesItsParentsSocketAlone) {
  auto listener = Must(Listener::Open({.listen = "127.0.0.1:0"}));
  ASSERT_OK(listener->Start([](int socket, const std::string&) { close(socket); }));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = !listener->Health().ok();
    listener.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_THAT(Listener::Open({.listen = listener->address()}), FailsWith(HasSubstr("in use")));
}

}  // namespace
}  // namespace qs::test
