// A replica that follows a root, passes its log on and answers proxies' fetches. It stops at the
// end of its input.
#include "qs/replica.h"

#include <iostream>
#include <limits>

#include "or_exit.h"
#include "qs/server.h"

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "usage: example_replica DIR LISTEN TOKEN_FILE UPSTREAM\n";
    return 2;
  }
  const qs::Security security = {.token_file = argv[3]};
  const auto replica =
      OrExit(qs::Replica::Open({.dir = argv[1], .upstreams = {argv[4]}, .security = security}));
  OrExit(replica->WaitUntilReady(absl::Seconds(30)));
  OrExit(replica->Compact());  // Only so that the demo compares settled directories.

  const auto server =
      OrExit(qs::Server::Start({.listen = argv[2], .security = security}, *replica));
  std::cout << server->address() << " serves index " << replica->index() << std::endl;

  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
}
