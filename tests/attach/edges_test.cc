// Moments and shortages that a reader meets only rarely.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/db/core.h"
#include "lib/db/node_access.h"
#include "lib/db/shared_state.h"
#include "tests/attach/attached.h"

namespace qs::test {
namespace {

TEST(AttachedToAFollower, AReadWaitsForANodeThatHasJustSaidThatItIsReady) {
  Deployment deployment;
  const std::string address = "unix:" + deployment.NewPath();
  const Index index = Put(*deployment.root(), "k", "v");
  deployment.root().StopServing();
  ReplicaHost& replica = deployment.LaunchReplica({.node = {.attachable = true}});
  const auto server = Must(AttachServer::Start({.listen = address}, *replica));
  AttachedReader reader = Attach(address);

  // The first step of becoming ready, without the second.
  internal::NodeAccess::CoreOf(*replica)->cache().shared_state()->Announce(
      {.generation = 1, .index = index, .ready = 1}, /*keys=*/1);
  reader.WaitFor(index, milliseconds(0));
  reader.SetTimeout(milliseconds(200));
  EXPECT_EQ(CodeOf([&] { reader.Get("k"); }), QS_TIMEOUT);

  reader.SetTimeout(absl::ToChronoMilliseconds(kPatience));
  deployment.root().StartServing();
  EXPECT_EQ(reader.Get("k"), "v");
}

// What qs_attach returns in a process that can open only so many more descriptors.
int AttachWithSpareDescriptors(const std::string& address, int spare) {
  constexpr int kLimit = 512;
  const pid_t child = fork();
  if (child == 0) {
    const rlimit limit = {kLimit, kLimit};
    setrlimit(RLIMIT_NOFILE, &limit);
    while (open("/dev/null", O_RDONLY) >= 0) {
    }
    for (int i = 1; i <= spare; ++i) close(kLimit - i);
    qs_reader* reader = nullptr;
    _exit(-qs_attach(address.c_str(), nullptr, &reader));
  }
  int status = -1;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? -WEXITSTATUS(status) : status;
}

TEST(Attached, AShortageOfDescriptorsIsAnErrorAndNotASlowReader) {
  const AttachedRoot root;
  // It takes one for the socket, and two for the memory.
  for (const int spare : {0, 1, 2}) {
    EXPECT_EQ(AttachWithSpareDescriptors(root.address, spare), QS_EXHAUSTED) << spare;
  }
  EXPECT_EQ(AttachWithSpareDescriptors(root.address, 3), QS_OK);
}

// A root's own age is always zero, so only the reader's clock can tell that it has gone.
TEST(Rule21, ADeadRootGrowsStale) {
  AttachedRoot root;
  Put(*root.store, "k", "v");
  AttachedReader reader = Attach(root.address);
  reader.SetMaxAge(milliseconds(20));
  root.Stop();
  EXPECT_TRUE(Eventually([&] { return CodeOf([&] { reader.Get("k"); }) == QS_STALE; }));
}

}  // namespace
}  // namespace qs::test
