// A process that forks without calling exec.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "qs/testing.h"
#include "tests/host/fresh_process.h"

namespace qs::test {
namespace {

using Forking = FreshProcess;

const auto kRefused = StatusIs(absl::StatusCode::kFailedPrecondition, ::testing::HasSubstr("fork"));

void ExpectRefusals(Reader& reader) {
  for (const char* key : {"a", "absent"}) {
    EXPECT_THAT(reader.Get(key), kRefused);
    std::thread([&] { EXPECT_THAT(reader.Get(key), kRefused); }).join();
    EXPECT_THAT(reader.TryGet(key), ::testing::Optional(kRefused));
    EXPECT_THAT(reader.GetStored(key), kRefused);
    Result answer = std::nullopt;
    reader.GetAsync(key, {}, [&](Result result) { answer = std::move(result); });
    EXPECT_THAT(answer, kRefused);
  }
  EXPECT_THAT(reader.MultiGet({"a"}), kRefused);
  EXPECT_THAT(reader.Scan(), kRefused);
  EXPECT_THAT(reader.GetSnapshot(), kRefused);
  EXPECT_THAT(reader.Watch(), kRefused);
  EXPECT_THAT(reader.WaitFor(9, absl::InfiniteDuration()), kRefused);
  EXPECT_THAT(reader.Stats(), kRefused);
  EXPECT_THAT(reader.GetAt("a", 1), kRefused);
  EXPECT_THAT(reader.History("a"), kRefused);
  EXPECT_THAT(reader.Diff(0, 1, [](const Difference&) {}), kRefused);
  EXPECT_THAT(reader.GetDigest(), kRefused);
  EXPECT_EQ(reader.index(), 0);
  reader.Close();
}

void ExpectNothingNewToOpen() {
  const std::string dir = Path("new");
  const ClientOptions source{.address = "unix:" + Path("socket")};
  EXPECT_THAT(Store::Open({.dir = dir}), kRefused);
  EXPECT_THAT(Replica::Open({.dir = dir, .upstreams = {source.address}}), kRefused);
  EXPECT_THAT(Proxy::Open({.dir = dir, .upstreams = {source.address}}), kRefused);
  EXPECT_THAT(Client::Connect(source), kRefused);
  EXPECT_THAT(Backup(source, dir), kRefused);
  EXPECT_THAT(Promote(Path("replica")), kRefused);
  EXPECT_THAT(Restore(Path("replica"), dir), kRefused);
  EXPECT_THAT(RestoreFromArchive({.url = "file://" + Path("bucket"), .dir = dir}), kRefused);
  EXPECT_THAT(ArchiveCache::Open({.dir = dir, .url = "file://" + Path("bucket")}), kRefused);
  EXPECT_THAT(testing::Cluster::Create(), kRefused);
  EXPECT_NE(access(dir.c_str(), F_OK), 0);
}

void ExpectRefusals(Everything& all) {
  for (Reader* reader : all.readers()) ExpectRefusals(*reader);
  for (Writer* writer : std::initializer_list<Writer*>{all.root.get(), all.client.get()}) {
    EXPECT_THAT(writer->Write(Batch().Put("a", "the child's")), kRefused);
    EXPECT_THAT(writer->Revert(1, 1), kRefused);
  }
  for (const auto& scanner : all.scanners) EXPECT_THAT(scanner->Next(), kRefused);
  for (const auto& watcher : all.watchers) EXPECT_THAT(watcher->Next(kPatience), kRefused);
  for (const auto& snapshot : all.snapshots) {
    EXPECT_THAT(snapshot->Get("a"), kRefused);
    EXPECT_THAT(snapshot->Scan(), kRefused);
  }
  EXPECT_FALSE(all.root->position().ready);
  EXPECT_THAT(all.root->Backup(Path("new")), kRefused);
  EXPECT_THAT(all.root->Compact(), kRefused);
  EXPECT_THAT(Verify(*all.root, *all.client), kRefused);
  EXPECT_THAT(Server::Start({.listen = "unix:" + Path("new")}, *all.root), kRefused);
  EXPECT_THAT(all.cache->SizeOf("default", "CURRENT"), kRefused);
  absl::Status current;
  all.cache->GetCurrent("default", 0, kPatience, [&](const auto& got) { current = got.status(); });
  EXPECT_THAT(current, kRefused);
  all.server->SetServing(false);
  all.server->Shutdown(absl::ZeroDuration());
  ExpectNothingNewToOpen();
}

Everything globals;

TEST_F(Forking, TheChildIsRefusedAndTheParentIsUnharmed) {
  Run([] {
    globals.Open();
    // Some forks then find locks held, and threads waiting on condition variables.
    const std::jthread busy([](const std::stop_token& stop) {
      for (int i = 0; !stop.stop_requested(); ++i) {
        EXPECT_OK(globals.replica->WaitFor(Put(*globals.client, "c", Key("", i)), kPatience));
      }
    });
    for (int i = 0; i < 10; ++i) EXPECT_TRUE(Fork([] { ExpectRefusals(globals); })());

    EXPECT_THAT(Store::Open({.dir = Path("root")}), FailsWith(::testing::HasSubstr("in use")));
    EXPECT_FALSE(
        ArchiveCache::Open({.dir = Path("cache"), .url = "file://" + Path("bucket")}).ok());
    const auto client = Must(Client::Connect({.address = globals.server->address()}));
    EXPECT_OK(globals.proxy->WaitFor(Put(*client, "b", "3"), kPatience));
    for (const auto& snapshot : globals.snapshots) EXPECT_THAT(snapshot->Get("b"), Holds("2"));
    EXPECT_THAT(globals.proxy->Get("a"), Holds("1"));
  });
}

TEST_F(Forking, TheParentCanReopenWhileTheChildLives) {
  Run([] {
    auto all = std::make_unique<Everything>();
    all->Open();
    const auto succeeded = Fork([&] {
      EXPECT_TRUE(Eventually([] { return access(Path("reopened").c_str(), F_OK) == 0; }));
      all.reset();
    });
    all = std::make_unique<Everything>();
    all->Open();
    WriteFile(Path("reopened"), "");
    EXPECT_TRUE(succeeded());
    EXPECT_OK(Must(Client::Connect({.address = all->server->address()}))->Stats());
  });
}

TEST_F(Forking, NothingOpensInTheChildAlthoughTheParentHasClosedAll) {
  Run(
      [] {
        std::atexit([] { std::fputs("handler;", stderr); });
        Everything().Open();
        EXPECT_TRUE(Fork([] {
          ExpectNothingNewToOpen();
          std::fputs("buffered", std::fopen(Path("output").c_str(), "w"));
        })());
        EXPECT_EQ(ReadFile(Path("output")), "buffered");
      },
      "^handler;handler;$");
}

TEST_F(Forking, AHostWithOnlyAClient) {
  Run([] {
    globals.client = Must(Client::Connect({.address = "unix:" + Path("socket")}));
    EXPECT_THAT(globals.client->Get("a"), StatusIs(absl::StatusCode::kUnavailable));
    EXPECT_TRUE(Fork([] { ExpectRefusals(*globals.client); })());
  });
}

TEST_F(Forking, TheChildLeavesATestClusterAlone) {
  Run([] {
    auto cluster = Must(testing::Cluster::Create());
    Must(cluster->AddReplica());
    EXPECT_TRUE(Fork([&] {
      EXPECT_THAT(cluster->Settle(), kRefused);
      cluster.reset();
    })());
    Put(cluster->root(), "a", "1");
    EXPECT_OK(cluster->root().Compact());
  });
}

// The budget in `globals` was made before the fork, as a prefork server's settings would be.
TEST_F(Forking, BeforeTheFirstUseLeavesBothProcessesFree) {
  Run([] {
    EXPECT_TRUE(Fork([] { globals.Open(); })());
    globals.Open();
  });
}

}  // namespace
}  // namespace qs::test
