// A process that exits with qs's objects still open.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "tests/host/fresh_process.h"

namespace qs::test {
namespace {

using Exiting = FreshProcess;

Everything globals;

TEST_F(Exiting, GlobalsAreDestroyedAndTheirDataIsKept) {
  Run([] { globals.Open(); });
  Run([] { EXPECT_THAT(Must(Replica::Open({.dir = Path("replica")}))->Get("b"), Holds("2")); });
  EXPECT_NE(access(Path("socket").c_str(), F_OK), 0);
}

TEST_F(Exiting, LeakedNodesMayBeAtWork) {
  Run([] {
    static auto* const leaked = new Everything;
    leaked->Open();
    static std::atomic<int> compactions = 0;
    std::thread([] {
      for (int i = 0;; ++i) {
        leaked->root->Write(Batch().Put(Key("k", i), RandomBytes(50'000, i))).IgnoreError();
        leaked->proxy->Get(Key("k", i / 2)).IgnoreError();
      }
    }).detach();
    std::thread([] {
      for (;; ++compactions) leaked->replica->Compact().IgnoreError();
    }).detach();
    std::thread([] {
      while (true) Store::Open({.dir = Path("another")}).IgnoreError();
    }).detach();
    EXPECT_TRUE(Eventually([] { return compactions > 1 && leaked->root->index() > 20; }));
  });
}

std::unique_ptr<Store> store;

void WriteAtExit() {
  const absl::Status status = store->Write(Batch().Put("last", "words")).status();
  std::fprintf(stderr, "%s;", absl::StatusCodeToString(status.code()).c_str());
}

TEST_F(Exiting, NodesAreOpenForHandlersThatAreNewerThanTheFirstOpen) {
  Run(
      [] {
        std::atexit(WriteAtExit);
        store = Must(Store::Open({.dir = Path("root")}));
        std::atexit(WriteAtExit);
        globals.root = Must(Store::Open({.dir = Path("another")}));
      },
      "^OK;CANCELLED;$");
}

TEST_F(Exiting, FromACallThatKeepsTheNodeFromClosing) {
  constexpr int kCode = 5;
  Run(
      [] {
        std::atexit(WriteAtExit);
        store = Must(Store::Open({.dir = Path("root")}));
        Must(store->Diff(0, Put(*store, "k", "v"), [](const Difference&) { Exit(kCode); }));
        ADD_FAILURE();
      },
      "^CANCELLED;$", kCode);
}

TEST_F(Exiting, WithStaticsInAPlugin) {
  for (const char* ending : {"keep", "unload"}) {
    Run([&] {
      execl(QS_LOAD_PLUGIN, QS_LOAD_PLUGIN, QS_PLUGIN, ending, nullptr);
      ADD_FAILURE();
    });
  }
}

}  // namespace
}  // namespace qs::test
