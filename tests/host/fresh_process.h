// Running a piece of a test in a process that has never used qs.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "qs/archive_cache.h"
#include "qs/qs.h"
#include "tests/support/data.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace qs::test {

// Its tests must not use qs before their last Run, since each new process repeats them up to there.
class FreshProcess : public ::testing::Test {
 protected:
  FreshProcess();

  // Runs `host`, then calls exit. Expects that to end the process, in time and with `code`, and
  // what it printed to stderr to match `printed`. A failed expectation in `host` fails the test.
  static void Run(const std::function<void()>& host, const std::string& printed = "^$",
                  int code = 0);

 private:
  std::unique_ptr<TempDir> dir_;
};

// Inside a directory that the test and its processes share.
std::string Path(const std::string& name);

[[noreturn]] void Exit(int code);

// Forks, and has the child run `child` and exit. Returns a function that waits for the child and
// says whether it ended well.
std::function<bool()> Fork(const std::function<void()>& child);

// One of everything that a host can hold, in use.
struct Everything {
  void Open();

  MemoryBudget budget{size_t{512} << 20};
  std::unique_ptr<Store> root;
  std::unique_ptr<Server> server;
  std::unique_ptr<Replica> replica;
  std::unique_ptr<Proxy> proxy;
  std::unique_ptr<Client> client;
  std::unique_ptr<ArchiveCache> cache;
  std::vector<std::unique_ptr<Scanner>> scanners;
  std::vector<std::unique_ptr<Snapshot>> snapshots;
  std::vector<std::unique_ptr<Watcher>> watchers;

  std::vector<Reader*> readers() const {
    return {root.get(), replica.get(), proxy.get(), client.get()};
  }
};

}  // namespace qs::test
