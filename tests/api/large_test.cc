// Batches and replies that are too large to be handled as small ones are.
#include <future>
#include <map>
#include <random>

#include "tests/api/common.h"

namespace qs::test {
namespace {

TEST(LargeBatch, IsTheSameOnEveryNodeAndInAWatchThroughAServer) {
  constexpr int kKeys = 12'000;  // More than a commit remembers, and than one part of an event.
  Deployment deployment;
  RootHost& root = deployment.root();
  ReplicaHost& replica = deployment.AddReplica();
  ProxyHost& proxy = deployment.AddProxy();
  const auto client = deployment.Connect(root.address());
  const auto watcher = Must(client->Watch({}));
  ASSERT_EQ(Must(watcher->Next(kPatience)).kind, WatchEvent::Kind::kSynced);
  replica.Stop();  // It then gets all the entries in one chunk.

  std::mt19937 random(1);
  std::map<std::string, std::string> model;
  std::vector<std::map<std::string, std::string>> models;
  for (const int operations : {2 * kKeys, 10, 2 * kKeys, 10}) {
    Batch batch;
    for (int i = 0; i < operations; ++i) {
      const std::string key = Key("k", static_cast<int>(random() % kKeys));
      if (random() % 16 == 0) {
        batch.Delete(key);
        model.erase(key);
      } else {
        batch.Put(key, model[key] = std::to_string(random()));
      }
    }
    Must(models.size() < 2 ? client->Write(batch) : root->Write(batch));
    models.push_back(model);
  }
  replica.Start();

  std::map<std::string, std::string> watched;
  for (const auto& expected : models) {
    for (const Change& change : Must(watcher->Next(kPatience)).changes) {
      change.entry ? void(watched[change.key] = change.entry->value)
                   : void(watched.erase(change.key));
    }
    EXPECT_TRUE(watched == expected);
  }
  deployment.CatchUp(*replica);
  deployment.CatchUp(*proxy);
  EXPECT_EQ(Must(root->GetDigest()).keys, model.size());
  EXPECT_EQ(Must(proxy->GetDigest()), Must(root->GetDigest()));
  for (Index index = 1; index <= models.size(); ++index) {
    EXPECT_EQ(Must(replica->GetDigest(index)), Must(root->GetDigest(index)));
    EXPECT_EQ(Must(root->GetDigest(index)).keys, models[index - 1].size());
  }
}

TEST(LargeReplies, AllArriveWhenTogetherTheyExceedTheLimit) {
  constexpr int kReaders = 16;
  Deployment deployment;
  const std::string value = RandomBytes(4 * kMiB, 1);
  const Entry entry{value, Put(*deployment.root(), "k", value)};
  const auto client = deployment.Connect(deployment.root().address());
  std::vector<std::future<Result>> reads(kReaders);
  for (std::future<Result>& read : reads) {
    read = std::async(std::launch::async, [&] { return client->Get("k", kPatiently); });
  }
  for (std::future<Result>& read : reads) EXPECT_TRUE(Must(read.get()) == entry);
}

}  // namespace
}  // namespace qs::test
