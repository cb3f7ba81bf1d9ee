#include "tests/host/fresh_process.h"

#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>

// NOLINTBEGIN(concurrency-mt-unsafe): exit is under test, and the rest runs before any thread.
namespace qs::test {
namespace {

constexpr const char* kDirVariable = "QS_HOST_TEST_DIR";

// The alarm ends a process that hangs. GoogleTest prints nothing in these processes by itself.
[[noreturn]] void RunAndExit(const std::function<void()>& body, int code) {
  alarm(60);
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  const auto& result = *::testing::UnitTest::GetInstance()->current_test_info()->result();
  for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
  Exit(result.Failed() ? 1 : code);
}

}  // namespace

FreshProcess::FreshProcess() {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // It runs the program anew.
  static const bool inherited = std::getenv(kDirVariable) != nullptr;
  if (inherited) {
    setenv("TMPDIR", std::getenv(kDirVariable), 1);
  } else {
    dir_ = std::make_unique<TempDir>();
    setenv(kDirVariable, dir_->path().c_str(), 1);
  }
}

void FreshProcess::Run(const std::function<void()>& host, const std::string& printed, int code) {
  EXPECT_EXIT(RunAndExit(host, code), ::testing::ExitedWithCode(code), printed);
}

std::string Path(const std::string& name) { return std::getenv(kDirVariable) + ("/" + name); }

void Exit(int code) { std::exit(code); }

std::function<bool()> Fork(const std::function<void()>& child) {
  constexpr int kCode = 7;
  const pid_t pid = fork();
  if (pid == 0) RunAndExit(child, kCode);
  return [pid] {
    int status = 0;
    return waitpid(pid, &status, 0) == pid && ::testing::ExitedWithCode(kCode)(status);
  };
}

void Everything::Open() {
  const NodeOptions node{.memory = budget};
  const std::string bucket = "file://" + Path("bucket");
  mkdir(Path("bucket").c_str(), S_IRWXU);
  root = Must(Store::Open({.dir = Path("root"), .node = node, .archive = {.url = bucket}}));
  cache = Must(ArchiveCache::Open({.dir = Path("cache"), .url = bucket}));
  server = Must(Server::Start({.listen = "unix:" + Path("socket")}, *root));
  const std::vector upstreams = {server->address()};
  replica = Must(Replica::Open({.dir = Path("replica"), .upstreams = upstreams, .node = node}));
  proxy = Must(Proxy::Open({.dir = Path("proxy"), .upstreams = upstreams, .node = node}));
  client = Must(Client::Connect({.address = server->address()}));
  const Index index = Must(client->Write(Batch().Put("a", "1").Put("b", "2")));
  for (Reader* reader : readers()) {
    Must(reader->WaitFor(index, kPatience));
    EXPECT_THAT(reader->Get("a"), Holds("1"));
    EXPECT_THAT(reader->Get("absent"), IsAbsent());
    Must(scanners.emplace_back(Must(reader->Scan()))->Next());
    snapshots.push_back(Must(reader->GetSnapshot()));
    Must(watchers.emplace_back(Must(reader->Watch()))->Next(kPatience));
  }
}

}  // namespace qs::test
// NOLINTEND(concurrency-mt-unsafe)
